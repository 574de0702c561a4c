"""Describe this machine. It is quick, measures nothing, and takes no memory on any GPU."""

import os
import platform
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from lmkiln.hardware import host, nvidia
from lmkiln.hardware.machine import Device, Machine

_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NO_BF16 = ("gfx900", "gfx906", "gfx10")  # AMD's older GPUs


def discover() -> Machine:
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
