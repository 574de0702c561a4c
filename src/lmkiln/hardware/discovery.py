"""Describe this machine. It is quick, measures nothing, and takes no memory on any card."""

import os
import platform
import warnings
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch

from lmkiln.hardware import host, nvidia
from lmkiln.hardware.machine import Device, Machine

_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def discover() -> Machine:
    with warnings.catch_warnings(action="ignore"):  # restated below, with a remedy
        cards, problems = _cards()
    peers = range(len(cards) if len(cards) > 1 else 0)
    name, native_bf16 = host.cpu_info()
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        torch=str(torch.__version__),
        triton=_triton_version(),
        compiler=host.compiler(),
        cores=host.cores(),
        cpu=Device(
            type="cpu", name=name, memory_bytes=host.memory_bytes(), native_bf16=native_bf16
        ),
        accelerators=cards or _apple_gpu(),
        peer_access=[
            [a == b or torch.cuda.can_device_access_peer(a, b) for b in peers] for a in peers
        ],
        problems=problems,
    )


def _triton_version() -> str | None:
    if find_spec("triton") is None:
        return None
    try:
        return metadata.version("triton")
    except metadata.PackageNotFoundError:  # ROCm's build goes by another name
        return "unknown"


def _cards() -> tuple[list[Device], list[str]]:
    """The cards that torch can use, and why any other cannot be."""
    if any(os.environ.get(name) in ("", "-1") for name in _VISIBILITY):
        return [], []
    listed = nvidia.cards()
    if not torch.cuda.is_available():
        problems = [nvidia.remedy(card, torch.version.cuda) for card in dict.fromkeys(listed)]
        if Path("/dev/kfd").exists() and not torch.version.hip:
            problems.append("torch cannot use the AMD card. Install torch's ROCm build.")
        return [], problems

    driver = listed[0].driver if listed else None
    cards = [_card(index, driver) for index in range(torch.cuda.device_count())]
    built_for = [arch[3:].rstrip("af") for arch in torch.cuda.get_arch_list() if arch[:3] == "sm_"]
    oldest = min(map(int, built_for), default=0)
    problems = [
        nvidia.remedy(nvidia.Card(card.name, driver or "0", card.capability), torch.version.cuda)
        for card in cards
        if card.capability is not None and card.capability < oldest
    ]
    if problems and len(problems) < len(cards):
        problems.append("To train on the other cards, list them alone in CUDA_VISIBLE_DEVICES.")
    return ([] if problems else cards), problems


def _card(index: int, driver: str | None) -> Device:
    card = torch.cuda.get_device_properties(index)
    capability = None if torch.version.hip else 10 * card.major + card.minor
    gfx = card.gcnArchName.split(":")[0] if torch.version.hip else None
    return Device(
        type="cuda",
        name=card.name,
        memory_bytes=card.total_memory,
        capability=capability,
        gfx=gfx,
        shared_memory_bytes=getattr(card, "shared_memory_per_block_optin", None)
        or getattr(card, "shared_memory_per_block", None),
        driver=f"ROCm {torch.version.hip}" if torch.version.hip else driver,
        # torch.cuda.is_bf16_supported() counts emulation, and so says yes on a T4.
        native_bf16=capability >= 80
        if capability
        else not str(gfx).startswith(("gfx900", "gfx906", "gfx10")),
    )


def _apple_gpu() -> list[Device]:
    if not torch.backends.mps.is_available():
        return []
    return [
        Device(
            type="mps",
            name=torch.backends.mps.get_name(),
            memory_bytes=torch.mps.recommended_max_memory(),
            driver=f"macOS {platform.mac_ver()[0]}",
            native_bf16=torch.backends.mps.is_macos_or_newer(14, 0),
        )
    ]
