"""Measure a machine's devices and the links between them.

Data sheets are never used: GPUs of one name differ, and a wrong peak gives a utilisation of 104%.
"""

import shutil
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from lmkiln.console import warn
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.hardware.config import MatmulLibrary
from lmkiln.hardware.isolation import Failure, run_isolated
from lmkiln.hardware.machine import AllReduce, Device, Link, Machine, Probe, Speed
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES, free_bytes, measure_link, seconds_each
from lmkiln.kernels.matmuls import onednn_is_usable, onednn_matmuls, tf32_matmuls

DEADLINE = 120.0  # seconds
ONEDNN_GAIN = 1.05  # less may be noise: on some CPUs torch's default is oneDNN already


def measure(machine: Machine) -> Probe:
    cpu = _speeds([machine.cpu])[0]
    accelerators = _speeds(machine.accelerators) if machine.accelerators else []
    kind, all_reduce, link = machine.best_device, None, None
    if len(accelerators) > 1:
        all_reduce, link = check_all_reduce(Plan(device=kind, processes=len(accelerators)))
    elif not accelerators and machine.cores > 1:
        try:
            link = run_isolated(measure_link, Plan(processes=2), DEADLINE)[0]
        except Failure as failure:
            warn(f"The link between processes was not measured ({failure.kind}: {failure.reason}).")
    return Probe(
        machine=machine,
        free_disk_bytes=shutil.disk_usage(".").free,
        cpu=cpu,
        accelerators=accelerators,
        all_reduce=all_reduce,
        links={kind: link} if link else {},
    )


def _speeds(devices: list[Device]) -> list[Speed]:
    work, plan = partial(_measure_all, devices), Plan(device=devices[0].type)
    try:
        return run_isolated(work, plan, DEADLINE)[0]
    except Failure as failure:
        raise LmkilnError(
            f"The {devices[0].name} cannot run a matmul ({failure.kind}: {failure.reason}). "
            "Free it or repair its driver, or hide it with CUDA_VISIBLE_DEVICES."
        ) from None


def _measure_all(devices: list[Device], _: Rank) -> list[Speed]:
    return [_speed(x, Rank(torch.device(x.type, index))) for index, x in enumerate(devices)]


def _speed(device: Device, rank: Rank) -> Speed:
    budget = 0.1 if device.type == "cpu" else 0.3  # a GPU's clock takes a while to settle

    def rate(amount: int, work: Callable[[], object], budget: float = budget) -> float:
        work()
        return float(f"{amount / seconds_each(work, rank, budget=budget):.3g}")

    free = free_bytes(rank.device)
    side, rates = {"cpu": 1024, "mps": 4096, "cuda": 8192}[device.type], {}
    for precision in device.precisions:
        a, b, out = torch.randn(3, side, side, device=rank.device, dtype=DTYPES[precision])
        with tf32_matmuls(precision == "tf32"):
            rates[precision] = rate(2 * side**3, partial(torch.mm, a, b.T, out=out))
    libraries: list[MatmulLibrary] = ["default"]
    if device.type == "cpu" and onednn_is_usable():
        a, b, out = torch.randn(3, side, side)
        with onednn_matmuls(True):
            found = rate(2 * side**3, partial(torch.mm, a, b.T, out=out))
        if found > ONEDNN_GAIN * rates["fp32"]:
            rates["fp32"], libraries = found, ["onednn", "default"]
    source, target = torch.ones(2, 2**25 if device.type == "cpu" else 2**27, device=rank.device)
    return Speed(
        name=device.name,
        free_memory_bytes=free,
        matmul_flops=rates,
        matmul_libraries=libraries,
        memory_bytes_per_second=rate(2 * source.nbytes, lambda: target.copy_(source), budget=0.02),
    )


def checked_link(rank: Rank) -> Link:
    """Check an all-reduce, since some GPUs' peer access copies zeros, and then measure the link."""
    pattern = (torch.arange(2**24, device=rank.device) % 251 + 1).float()
    dist.all_reduce(values := pattern * (rank.index + 1))
    if not torch.equal(values, pattern * sum(range(rank.world_size + 1))):
        raise Failure("wrong", "the sum came back wrong")
    return measure_link(rank)


def check_all_reduce(
    plan: Plan, work: Callable[[Rank], Link] = checked_link, deadline: float = DEADLINE
) -> tuple[AllReduce, Link | None]:
    """Try with peer-to-peer copies, then once without. There is no link if both fail."""
    failures: list[str] = []
    for direct in (True, False):
        try:
            link = run_isolated(work, plan.but(peer_to_peer=direct), deadline)[0]
        except Failure as failure:
            failures.append(f"peer-to-peer {'on' if direct else 'off'}: {failure.reason}")
        else:
            speed = link.bytes_per_second
            return AllReduce(peer_to_peer=direct, bytes_per_second=speed, failures=failures), link
    return AllReduce(peer_to_peer=False, failures=failures), None
