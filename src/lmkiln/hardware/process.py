"""One process's place in a job: its device, its threads, and its link to the other ranks."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import gettempdir

import torch
import torch.distributed as dist

from lmkiln.distributed.mesh import PATIENCE
from lmkiln.distributed.ranks import Rank
from lmkiln.files import cache_folder
from lmkiln.hardware import host
from lmkiln.hardware.plan import Plan

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.bfloat16,  # but for the wide matmuls
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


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
        dist.init_process_group(backend, f"file://{meeting}", PATIENCE, plan.processes, index)
    else:
        dist.init_process_group(backend, timeout=PATIENCE)
    if plan.device == "cuda":  # NCCL takes its memory here, and not at the first step's peak
        dist.all_reduce(torch.zeros(1, device=device))
        synchronize(device)
    yield Rank(device, dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()  # not after an error: it would wait for ranks that never come


def use_compiler_cache() -> None:
    """Keep compiled kernels in lmkiln's cache, unless the user has named a folder for them.

    Importing the compiler writes torch's temporary default into the variable, and children inherit
    it. Taken for a choice, it would give a trial and its run a cache each.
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
    """Have glibc return the holes in its heap, which are just too small to hold another tensor."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
