"""One process on its device: joining the other ranks, and measuring its memory and time."""

import ctypes
import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from tempfile import gettempdir

import torch
import torch.distributed as dist
from torch import Tensor

from lmkiln.distributed.ranks import TIMEOUT, Rank
from lmkiln.files import cache_folder
from lmkiln.hardware import host
from lmkiln.hardware.machine import Link, ring_share
from lmkiln.hardware.plan import Plan

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.bfloat16,  # but for the wide matmuls
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Only CUDA's allocator has an exception class for running out. The others are known by message.
OUT_OF_MEMORY = (
    "out of memory",  # CUDA's runtime, NCCL, Triton, and MPS's allocator
    "can't allocate memory",  # the CPU's
    "alloc_failed",  # cuBLAS, and cuDNN 8
    "allocation_failed",  # cuDNN 9
    "invalid buffer size",  # MPS: one tensor is more than Metal allows
    "outofmemory",  # Metal's kIOGPUCommandBufferCallbackErrorOutOfMemory
)
LONG_ENOUGH = 0.02  # seconds of one all-reduce, beside which latency hardly counts


@contextmanager
def joined(plan: Plan, index: int, meeting: Path | None) -> Iterator[Rank]:
    """Set this process up as the plan's `index`th on this machine.

    The ranks of one machine meet through a file. Without one, they meet as torchrun arranged.
    """
    use_compiler_cache()
    torch.set_num_threads(max(1, host.cores() // plan.processes))
    device = torch.device("cuda", index) if plan.device == "cuda" else torch.device(plan.device)
    if plan.device == "cuda":
        torch.cuda.set_device(device)
    elif plan.device == "cpu":
        keep_freed_memory()
    if meeting and plan.processes == 1:
        yield Rank(device)
        return

    if not plan.peer_to_peer:
        os.environ["NCCL_P2P_DISABLE"] = "1"
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # all buffers now, not each at its first use
    backend = "cpu:gloo,cuda:nccl" if plan.device == "cuda" else "gloo"
    if meeting:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        dist.init_process_group(backend, f"file://{meeting}", TIMEOUT, plan.processes, index)
    else:
        dist.init_process_group(backend, timeout=TIMEOUT)
    if plan.device == "cuda":  # NCCL takes its memory here, and not at the first step's peak
        dist.all_reduce(torch.zeros(1, device=device))
        synchronize(device)
    yield Rank(device, dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()  # not after an error: it would wait for ranks that never come


def use_compiler_cache() -> None:
    """Keep compiled kernels in lmkiln's cache, unless the user has named a folder for them.

    Importing the compiler writes torch's temporary default into the variable, and children inherit
    it. That default is replaced too, or a trial and its run would each have their own cache.
    """
    named = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if not named or named.startswith(str(Path(gettempdir(), "torchinductor_"))):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "inductor")


def keep_freed_memory() -> None:
    """Stop glibc returning each freed tensor to the kernel, to be faulted in again a step later."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def release_freed_memory() -> None:
    """Have glibc return the gaps in its heap to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def is_out_of_memory(error: BaseException) -> bool:
    cause = error.__cause__ if type(error) is RuntimeError else None  # a pipeline wraps its errors
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        cause and is_out_of_memory(cause)
    ):
        return True
    return isinstance(error, RuntimeError) and any(x in str(error).lower() for x in OUT_OF_MEMORY)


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
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def seconds_each(work: Callable[[], object], rank: Rank, *, budget: float) -> float:
    """Time warm work: the median of repeats for about `budget` seconds.

    All ranks repeat it equally often, so it may communicate.
    """
    times, spent = list[float](), 0.0
    while len(times) < 2 or rank.sum(spent) < budget * rank.world_size:
        synchronize(rank.device)
        start = time.perf_counter()
        work()
        synchronize(rank.device)
        times.append(time.perf_counter() - start)
        spent += times[-1]
    return statistics.median_low(times)


def measure_link(rank: Rank) -> Link:
    """Time all-reduces of one number, and then of more until they take a while. All must call."""

    def seconds(numbers: int) -> float:
        values = torch.zeros(numbers, device=rank.device)
        dist.all_reduce(values)
        mine = seconds_each(lambda: dist.all_reduce(values), rank, budget=0.02)
        return rank.sum(mine) / rank.world_size

    empty, numbers = min(seconds(1) for _ in range(3)), 2**16  # a busy moment only adds
    while (full := seconds(numbers)) < LONG_ENOUGH and numbers < 2**24:
        numbers *= 4
    sent = 2 * ring_share(rank.world_size) * 4 * numbers
    return Link(
        bytes_per_second=float(f"{sent / max(full - empty, full / 2):.3g}"),
        latency_seconds=float(f"{empty / (2 * (rank.world_size - 1)):.3g}"),  # a ring's hops
    )
