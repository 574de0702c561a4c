"""Describe this machine with torch, and measure its devices and the links between them.

Data sheets are never used: GPUs of one name differ, and a wrong peak gives a utilisation of 104%.
"""

import os
import platform
import shutil
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

from lmkiln.console import warn
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.hardware import host, nvidia
from lmkiln.hardware.isolation import Failure, run_isolated
from lmkiln.hardware.machine import AllReduce, Device, Link, Machine, Probe, Speed
from lmkiln.hardware.plan import MatmulLibrary, Plan
from lmkiln.hardware.process import DTYPES, free_bytes, measure_link, seconds_each
from lmkiln.kernels.matmuls import onednn_is_usable, onednn_matmuls, tf32_matmuls

_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NO_BF16 = ("gfx900", "gfx906", "gfx10")  # AMD's older GPUs
DEADLINE = 120.0  # seconds
ONEDNN_GAIN = 1.05  # less may be noise: on some CPUs torch's default is oneDNN already


def discover() -> Machine:
    """Describe this machine. It is quick, measures nothing, and takes no memory on any GPU."""
    with warnings.catch_warnings(action="ignore"):  # restated below, with a remedy
        gpus, problems = _gpus()
    peers = range(len(gpus) if len(gpus) > 1 else 0)
    name, native_bf16 = host.cpu_info()
    cpu = Device(type="cpu", name=name, memory_bytes=host.memory_bytes(), native_bf16=native_bf16)
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        torch=str(torch.__version__),
        triton=(host.version_of("triton") or "unknown") if find_spec("triton") else None,
        compiler=host.compiler(),
        cores=host.cores(),
        cpu=cpu,
        accelerators=gpus or _apple_gpu(),
        peer_access=[
            [a == b or torch.cuda.can_device_access_peer(a, b) for b in peers] for a in peers
        ],
        problems=problems,
    )


def _gpus() -> tuple[list[Device], list[str]]:
    """Return the GPUs that torch can use, and why any other cannot be."""
    if any(os.environ.get(name) in ("", "-1") for name in _VISIBILITY):
        return [], []
    listed = nvidia.gpus()
    if not torch.cuda.is_available():
        problems = [nvidia.remedy(gpu, torch.version.cuda) for gpu in dict.fromkeys(listed)]
        if Path("/dev/kfd").exists() and not torch.version.hip:
            problems.append("torch cannot use the AMD GPU. Install torch's ROCm build.")
        return [], problems

    driver = listed[0].driver if listed else None
    gpus = [_gpu(index, driver) for index in range(torch.cuda.device_count())]
    built_for = [arch[3:].rstrip("af") for arch in torch.cuda.get_arch_list() if arch[:3] == "sm_"]
    oldest = min(map(int, built_for), default=0)
    problems = [
        nvidia.remedy(nvidia.Gpu(gpu.name, driver or "0", gpu.capability), torch.version.cuda)
        for gpu in gpus
        if gpu.capability is not None and gpu.capability < oldest
    ]
    if problems and len(problems) < len(gpus):
        problems.append("To train on the other GPUs, list them alone in CUDA_VISIBLE_DEVICES.")
    return ([] if problems else gpus), problems


def _gpu(index: int, driver: str | None) -> Device:
    gpu = torch.cuda.get_device_properties(index)
    capability = None if torch.version.hip else 10 * gpu.major + gpu.minor
    gfx = gpu.gcnArchName.split(":")[0] if torch.version.hip else None
    # torch.cuda.is_bf16_supported() counts emulation, and so says yes on a T4.
    has_bf16 = capability >= 80 if capability else not str(gfx).startswith(_NO_BF16)
    return Device(
        type="cuda",
        name=gpu.name,
        memory_bytes=gpu.total_memory,
        capability=capability,
        gfx=gfx,
        shared_memory_bytes=getattr(gpu, "shared_memory_per_block_optin", None)
        or getattr(gpu, "shared_memory_per_block", None),
        driver=f"ROCm {torch.version.hip}" if torch.version.hip else driver,
        native_bf16=has_bf16,
    )


def _apple_gpu() -> list[Device]:
    if not torch.backends.mps.is_available():
        return []
    gpu = Device(
        type="mps",
        name=torch.backends.mps.get_name(),
        memory_bytes=torch.mps.recommended_max_memory(),
        driver=f"macOS {platform.mac_ver()[0]}",
        native_bf16=torch.backends.mps.is_macos_or_newer(14, 0),
    )
    return [gpu]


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
