"""Measure a machine's devices and the links between them. Data sheets are never used: GPUs of one
name differ, and a wrong peak gives a utilisation of 104%."""

import shutil
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from lmkiln.console import warn
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.hardware.config import DeviceType, MatmulLibrary
from lmkiln.hardware.isolation import Failure, run_isolated
from lmkiln.hardware.links import Link
from lmkiln.hardware.machine import AllReduce, Device, Machine, Probe, Speed
from lmkiln.hardware.memory import free_bytes
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES
from lmkiln.hardware.timing import measure_link, seconds_each
from lmkiln.kernels import onednn
from lmkiln.kernels.tf32 import tf32_matmuls

DEADLINE = 120.0  # seconds
ONEDNN_GAIN = 1.05  # the least that tells it from torch's default, which some CPUs get regardless


def measure(machine: Machine) -> Probe:
    gpus = Plan(device=machine.best_device, processes=len(machine.accelerators))
    cpu = _speeds([machine.cpu])[0]
    accelerators = _speeds(machine.accelerators) if machine.accelerators else []
    all_reduce = check_all_reduce(gpus) if gpus.processes > 1 else None
    links: dict[DeviceType, Link] = {}
    if all_reduce and all_reduce.bytes_per_second:
        links = _links(gpus.but(peer_to_peer=all_reduce.peer_to_peer))
    elif not accelerators and machine.cores > 1:
        links = _links(Plan(processes=2))
    return Probe(
        machine=machine,
        free_disk_bytes=shutil.disk_usage(".").free,
        cpu=cpu,
        accelerators=accelerators,
        all_reduce=all_reduce,
        links=links,
    )


def _links(plan: Plan) -> dict[DeviceType, Link]:
    try:
        return {plan.device: run_isolated(measure_link, plan, DEADLINE)[0]}
    except Failure as failure:
        warn(f"The link between processes was not measured ({failure.kind}: {failure.reason}).")
        return {}


def _speeds(devices: list[Device]) -> list[Speed]:
    try:
        return run_isolated(partial(_measure_all, devices), Plan(device=devices[0].type), DEADLINE)[
            0
        ]
    except Failure as failure:
        raise LmkilnError(
            f"The {devices[0].name} cannot run a matmul ({failure.kind}: {failure.reason}). "
            "Free it or mend its driver, or hide it with CUDA_VISIBLE_DEVICES."
        ) from None


def _measure_all(devices: list[Device], _: Rank) -> list[Speed]:
    return [
        measure_speed(device, Rank(torch.device(device.type, index)))
        for index, device in enumerate(devices)
    ]


def measure_speed(device: Device, rank: Rank) -> Speed:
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
    if device.type == "cpu" and onednn.is_usable():
        a, b, out = torch.randn(3, side, side)
        with onednn.onednn_matmuls(True):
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


def timed_all_reduce(rank: Rank) -> float:
    """Time an all-reduce in bytes a second, and check it: some GPUs' peer access copies zeros."""
    pattern = (torch.arange(2**24, device=rank.device) % 251 + 1).float()
    values = pattern * (rank.index + 1)
    dist.all_reduce(values)
    if not torch.equal(values, pattern * sum(range(rank.world_size + 1))):
        raise Failure("wrong", "the sum came back wrong")
    values.zero_()
    return values.nbytes / seconds_each(lambda: dist.all_reduce(values), rank, budget=0.3)


def check_all_reduce(
    plan: Plan, work: Callable[[Rank], float] = timed_all_reduce, deadline: float = DEADLINE
) -> AllReduce:
    """Try with peer-to-peer copies, then once without. The result has no speed if both fail."""
    failures: list[str] = []
    for peer_to_peer in (True, False):
        try:
            speed = min(run_isolated(work, plan.but(peer_to_peer=peer_to_peer), deadline))
        except Failure as failure:
            failures.append(f"peer-to-peer {'on' if peer_to_peer else 'off'}: {failure.reason}")
        else:
            return AllReduce(peer_to_peer=peer_to_peer, bytes_per_second=speed, failures=failures)
    return AllReduce(peer_to_peer=False, failures=failures)
