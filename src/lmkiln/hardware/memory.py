"""Measuring and bounding the memory that tensors take, on each kind of device."""

import os
import resource
import sys
from collections.abc import Callable, Iterable
from itertools import accumulate

import torch
from torch import Tensor

from lmkiln.hardware import host

# Only CUDA's allocator has an exception class for running out. The others say it in words.
OUT_OF_MEMORY = (
    "out of memory",  # CUDA's runtime, NCCL, Triton, and MPS's allocator
    "can't allocate memory",  # the CPU's
    "alloc_failed",  # cuBLAS, and cuDNN 8
    "allocation_failed",  # cuDNN 9
    "invalid buffer size",  # MPS: one tensor is more than Metal allows
    "outofmemory",  # Metal's kIOGPUCommandBufferCallbackErrorOutOfMemory
)


def is_out_of_memory(error: BaseException) -> bool:
    if type(error) is RuntimeError and error.__cause__:  # as a pipeline's stage wraps its errors
        return is_out_of_memory(error.__cause__) or _says_out_of_memory(error)
    return _says_out_of_memory(error)


def _says_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and any(words in str(error).lower() for words in OUT_OF_MEMORY)
    )


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":  # macOS keeps little free, and gives up its caches on demand
        return torch.mps.recommended_max_memory()
    return host.free_memory_bytes()


def limit_allocator(device: torch.device, n_bytes: int) -> None:
    """Make a GPU's allocator fail past `n_bytes`. The CPU's has no such switch."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, n_bytes / total), device)
    elif device.type == "mps":
        total = torch.mps.recommended_max_memory()
        torch.mps.set_per_process_memory_fraction(min(1.0, n_bytes / total))


def peak_bytes(device: torch.device, work: Callable[[], object], held: Iterable[Tensor]) -> int:
    """Measure the peak bytes of tensors while `work` runs, with those `held` throughout."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        work()
        return torch.mps.driver_allocated_memory()  # it keeps what it has once needed

    # The profiler sees the allocator itself, and so what compiled code and kernels take too.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return sum(tensor.nbytes for tensor in held) + int(max(accumulate(changes, initial=0)))


def process_peak_bytes(device: torch.device) -> int:
    """Return this process's peak memory, as a system monitor would have shown it."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "linux":  # getrusage would report the parent's peak if that was higher
        with open("/proc/self/status") as status:  # noqa: PTH123
            return 1024 * next(int(line.split()[1]) for line in status if line[:6] == "VmHWM:")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
