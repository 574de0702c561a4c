// A CUDA driver and runtime that compute nothing. Memory is mapped and never touched, and kernels
// are counted, not run. The functions named in launches.txt and no-ops.txt are added at build time.
//
// Each function returns 0 for success, and declares only as many arguments as it reads.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h"

long null_launches, null_syncs;  // read through ctypes by the benchmarks

// One stream at a time may capture. It gets whatever is launched meanwhile, which is not counted.
static void *capturing;
static long capture_id, captured, in_capture[64], events_in_capture;
static int capture_status;
static __thread int last_error;

static int spoil_capture(int error) {
  capture_status = cudaStreamCaptureStatusInvalidated;
  return last_error = error;
}

static int launch() {
  if (capture_status == cudaStreamCaptureStatusInvalidated)
    return last_error = cudaErrorStreamCaptureInvalidated;
  __sync_add_and_fetch(capturing ? &captured : &null_launches, 1);
  return 0;
}

static int await() {
  if (capturing) return spoil_capture(cudaErrorStreamCaptureUnsupported);
  __sync_add_and_fetch(&null_syncs, 1);
  return 0;
}

#define LAUNCHES(name) int name() { return launch(); }
#define WAITS(name) int name() { return await(); }
#define DOES_NOTHING(name) int name() { return 0; }
#define GIVES(name, value) int name(int *out) { *out = (value); return 0; }

static long last_handle = 4096;
#define GIVES_HANDLE(name) \
  int name(long *out) { *out = __sync_add_and_fetch(&last_handle, 64); return 0; }

// The card

static long setting(const char *name, long otherwise) {
  const char *value = getenv(name);
  return value ? atol(value) : otherwise;
}

#define CAPABILITY setting("NULL_CC", 89)
#define MEMORY (setting("NULL_MIB", CAPABILITY == 75 ? 15360 : CAPABILITY == 90 ? 81559 : 24564) << 20)
#define CONTEXT_MEMORY (500L << 20)
#define SHARED_MEMORY \
  (CAPABILITY == 75 ? 65536 : CAPABILITY == 80 ? 166912 : CAPABILITY == 90 ? 232448 : 101376)

static int attribute(enum cudaDeviceAttr which) {
  switch (which) {
  case cudaDevAttrMaxThreadsPerBlock:
  case cudaDevAttrMaxBlockDimX:
  case cudaDevAttrMaxBlockDimY: return 1024;
  case cudaDevAttrMaxBlockDimZ: return 64;
  case cudaDevAttrMaxGridDimX: return 2147483647;
  case cudaDevAttrMaxGridDimY:
  case cudaDevAttrMaxGridDimZ: return 65535;
  case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
  case cudaDevAttrMaxSharedMemoryPerBlockOptin: return SHARED_MEMORY;
  case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return SHARED_MEMORY + 1024;
  case cudaDevAttrWarpSize: return 32;
  case cudaDevAttrMaxRegistersPerBlock:
  case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
  case cudaDevAttrClockRate: return 1700000;
  case cudaDevAttrMemoryClockRate: return 2619000;
  case cudaDevAttrGlobalMemoryBusWidth: return 5120;
  case cudaDevAttrL2CacheSize: return 50 << 20;
  case cudaDevAttrMultiProcessorCount: return CAPABILITY == 75 ? 40 : CAPABILITY == 90 ? 132 : 128;
  case cudaDevAttrMaxThreadsPerMultiProcessor:
    return CAPABILITY == 75 ? 1024 : CAPABILITY == 80 || CAPABILITY == 90 ? 2048 : 1536;
  case cudaDevAttrComputeCapabilityMajor: return CAPABILITY / 10;
  case cudaDevAttrComputeCapabilityMinor: return CAPABILITY % 10;
  default: return 0;
  }
}

int cudaDeviceGetAttribute(int *out, int which) { *out = attribute(which); return 0; }
int cuDeviceGetAttribute(int *out, int which) { *out = attribute(which); return 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp *card) {
  memset(card, 0, sizeof *card);
  sprintf(card->name, "Null sm_%ld", CAPABILITY);
  card->totalGlobalMem = MEMORY;
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = 16;
  card->regsPerBlock = card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return 0;
}

static __thread int current_card;

GIVES(cudaGetDeviceCount, setting("NULL_CARDS", 1))
GIVES(cudaGetDevice, current_card)
GIVES(cuCtxGetDevice, current_card)
GIVES(cudaDriverGetVersion, 13000)
GIVES(cuDriverGetVersion, 13000)
GIVES(cudaRuntimeGetVersion, 13000)
int cudaSetDevice(int card) { current_card = card; return 0; }
int cuDeviceGet(int *out, int card) { *out = card; return 0; }
int cuCtxGetCurrent(long *context) { *context = 64; return 0; }
int cuDevicePrimaryCtxGetState(int card, int *flags, int *active) { *flags = 0, *active = 1; return 0; }

int cudaGetDriverEntryPointByVersion(char *name, void **out, int version, long flags, int *missing) {
  *out = dlsym(RTLD_DEFAULT, name);
  if (missing) *missing = !*out;
  return 0;
}

// Errors

int cudaGetLastError() {
  int error = last_error;
  last_error = 0;
  return error;
}

int cuGetErrorString(int error, char **out) { *out = "null"; return 0; }

// Memory. The page before an allocation holds its size.

#define PAGE 4096
static size_t allocated;

int cudaMalloc(void **out, size_t bytes) {
  if (allocated + bytes > MEMORY - CONTEXT_MEMORY) return last_error = cudaErrorMemoryAllocation;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = mmap(0, PAGE + bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return last_error = cudaErrorMemoryAllocation;
  allocated += *(size_t *)start = bytes;
  *out = start + PAGE;
  return 0;
}

int cudaFree(char *memory) {
  if (capturing) return spoil_capture(cudaErrorStreamCaptureUnsupported);
  if (!memory) return 0;
  size_t bytes = *(size_t *)(memory - PAGE);
  allocated -= bytes;
  return munmap(memory - PAGE, PAGE + bytes);
}

int cudaMemGetInfo(size_t *free, size_t *total) {
  *free = MEMORY - CONTEXT_MEMORY - allocated, *total = MEMORY;
  return 0;
}

// Whatever the host reads back is zero. Large copies are weights, which nothing decides by.
int cudaMemcpyAsync(void *to, void *from, size_t bytes, enum cudaMemcpyKind kind) {
  if (kind == cudaMemcpyDeviceToHost && bytes < 1 << 22) memset(to, 0, bytes);
  return launch();
}

int cudaHostAlloc(void **out, size_t bytes) { *out = malloc(bytes); return 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes *out) { memset(out, 0, sizeof *out); return 0; }
int cuPointerGetAttribute(long *out, int which, long pointer) { *out = pointer; return 0; }

// Kernels

GIVES_HANDLE(cuModuleLoad)
GIVES_HANDLE(cuModuleLoadData)
GIVES_HANDLE(cuModuleGetFunction)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2)

enum { MAX_THREADS_PER_BLOCK = 0, REGISTERS = 4 };  // of CUfunction_attribute

int cuFuncGetAttribute(int *out, int which) {
  *out = which == MAX_THREADS_PER_BLOCK ? 1024 : which == REGISTERS ? 32 : 0;
  return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
  memset(out, 0, sizeof *out);
  out->maxThreadsPerBlock = 1024;
  out->numRegs = 32;
  out->ptxVersion = out->binaryVersion = CAPABILITY == 89 ? 86 : CAPABILITY;
  return 0;
}

// Streams and events

WAITS(cudaStreamSynchronize)
WAITS(cudaDeviceSynchronize)
WAITS(cudaEventSynchronize)
GIVES_HANDLE(cudaEventCreate)
GIVES_HANDLE(cudaEventCreateWithFlags)
GIVES_HANDLE(cudaStreamCreateWithPriority)
GIVES_HANDLE(cudaStreamCreateWithFlags)

// Long, so that Inductor's benchmarks of each kernel's tilings need few repeats.
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 20; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -5; return 0; }

// Graphs. A graph's handle is one more than the number of its nodes.

int cudaStreamBeginCapture(void *stream) {
  if (!stream || capturing) return last_error = cudaErrorStreamCaptureUnsupported;
  capturing = stream, capture_status = cudaStreamCaptureStatusActive;
  capture_id++, captured = events_in_capture = 0;
  return 0;
}

int cudaStreamEndCapture(void *stream, long *graph) {
  if (stream != capturing) return last_error = cudaErrorIllegalState;
  int spoilt = capture_status == cudaStreamCaptureStatusInvalidated;
  capturing = 0, capture_status = cudaStreamCaptureStatusNone, *graph = spoilt ? 0 : captured + 1;
  return spoilt ? last_error = cudaErrorStreamCaptureInvalidated : 0;
}

int cudaStreamIsCapturing(void *stream, int *status) {
  *status = stream == capturing ? capture_status : cudaStreamCaptureStatusNone;
  return 0;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, long *id) {
  if (id) *id = capture_id;
  return cudaStreamIsCapturing(stream, status);
}

// A capture may not depend on work outside it. Nor may another stream here depend on a capture.
int cudaEventRecordWithFlags(long event, void *stream) {
  if (capturing && stream == capturing) in_capture[events_in_capture++ % 64] = event;
  return 0;
}

int cudaEventRecord(long event, void *stream) { return cudaEventRecordWithFlags(event, stream); }

int cudaStreamWaitEvent(void *stream, long event) {
  if (!capturing) return 0;
  int inside = 0;
  for (int n = 0; n < events_in_capture && n < 64; n++) inside |= in_capture[n] == event;
  return inside == (stream == capturing) ? 0 : spoil_capture(cudaErrorStreamCaptureIsolation);
}

int cudaGraphGetNodes(long graph, void *nodes, size_t *count) { *count = graph - 1; return 0; }
GIVES_HANDLE(cudaGraphInstantiateWithFlags)

// cuBLAS and NCCL

GIVES_HANDLE(cublasCreate_v2)
GIVES_HANDLE(cublasLtCreate)
GIVES_HANDLE(ncclCommInitRank)
GIVES_HANDLE(ncclCommInitRankConfig)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}

// NCCL can be captured, but lmkiln must keep it out of its graphs.
int ncclAllReduce() { return capturing ? 5 : 0; }  // ncclInvalidUsage
int ncclAllGather() { return ncclAllReduce(); }

int ncclCommGetAsyncError(void *communicator, int *error) { *error = 0; return 0; }
