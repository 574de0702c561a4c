"""One process's place in a job: its device, its threads, and its link to the other ranks."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from lmkiln.files import cache_folder
from lmkiln.hardware import host
from lmkiln.hardware.plan import Plan

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Rank:
    device: torch.device
    index: int = 0
    world_size: int = 1

    @property
    def leads(self) -> bool:
        return self.index == 0

    def sum(self, value: float) -> float:
        """The sum of every rank's value, in fp64. All ranks must call it."""
        if self.world_size == 1:
            return value
        total = torch.tensor(value, dtype=torch.float64, device=self.device)
        dist.all_reduce(total)
        return total.item()


@contextmanager
def joined(plan: Plan, index: int, meeting: Path) -> Iterator[Rank]:
    """Set this process up as one rank of the plan. The ranks find each other through a file."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
    torch.set_num_threads(max(1, host.cores() // plan.processes))
    device = torch.device("cuda", index) if plan.device == "cuda" else torch.device(plan.device)
    if plan.device == "cuda":
        torch.cuda.set_device(device)
    elif plan.device == "cpu":
        keep_freed_memory()
    if plan.processes == 1:
        yield Rank(device)
        return

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if not plan.peer_to_peer:
        os.environ["NCCL_P2P_DISABLE"] = "1"
    dist.init_process_group(
        "nccl" if plan.device == "cuda" else "gloo",
        init_method=f"file://{meeting}",
        rank=index,
        world_size=plan.processes,
        timeout=timedelta(minutes=30),
        device_id=device if plan.device == "cuda" else None,
    )
    yield Rank(device, index, plan.processes)
    dist.destroy_process_group()  # not after an error: it would wait for ranks that never come


def keep_freed_memory() -> None:
    """Stop glibc returning each freed tensor to the kernel, to be faulted in again a step later."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
