"""Which Python, pins and extras have wheels for a machine.

Each bound here is a fact about the pinned versions, and the tests check it with uv. The set-up uses
this module before anything is installed, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence
from typing import NamedTuple

from lmkiln.hardware import nvidia

OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)  # rustbpe has no wheels for 3.15
OLDEST_RELEASE = {"Linux": (2, 28), "Darwin": (12, 0)}
CURRENT_MACOS = (14, 0)  # the oldest that has the newest torch, and on which torch uses the GPU
OLD_MACOS_NEWEST_PYTHON = (3, 13)
OLDEST_RELEASE_OF_EXTRA = {
    ("mlx", "Linux"): (2, 35),
    ("mlx", "Darwin"): (14, 0),
    ("wandb", "Darwin"): (13, 0),
}


class SetupError(Exception):
    """What the machine lacks, in one line."""


class Host(NamedTuple):
    system: str  # Linux or Darwin
    processor: str  # x86_64, aarch64 or arm64
    release: tuple[int, ...]  # of glibc or of macOS; empty with another C library
    gpus: Sequence[nvidia.Gpu] = ()

    def named(self, release: tuple[int, ...]) -> str:
        """Name that release, as in "glibc 2.28" or "macOS 14"."""
        return f"macOS {release[0]}" if self.system == "Darwin" else f"glibc {dotted(release)}"


class Choice(NamedTuple):
    pins: str
    newest_python: tuple[int, int]
    extras: list[str]
    notes: list[str]  # what this machine goes without, a line each

    def allows(self, python: tuple[int, ...]) -> bool:
        return OLDEST_PYTHON <= python <= self.newest_python


def this_host() -> Host:
    system, (library, release) = platform.system(), platform.libc_ver()
    if system == "Darwin":
        release = platform.mac_ver()[0]
    elif library != "glibc":
        release = ""
    return Host(system, platform.machine(), major_minor(release), nvidia.gpus())


def choose(host: Host, extras: Sequence[str], pins: str = "") -> Choice:
    """Choose what to install on the host. `pins` overrides the choice of a constraints file."""
    if need := _unmet_need(host):
        raise SetupError(f"lmkiln needs {need}.")
    notes, newest_python = [], NEWEST_PYTHON
    if host.system == "Darwin" and host.release < CURRENT_MACOS:
        pins, newest_python = pins or nvidia.CUDA_12_PINS, OLD_MACOS_NEWEST_PYTHON
        notes.append(
            f"On {host.named(host.release)} lmkiln uses torch 2.10 and the CPU. "
            f"The GPU needs {host.named(CURRENT_MACOS)} or later."
        )
    pins = pins or nvidia.constraints_file(list(host.gpus), host.processor)
    notes += _gpu_notes(host, pins)

    kept = []
    for extra in extras:
        oldest = OLDEST_RELEASE_OF_EXTRA.get((extra, host.system), ())
        if host.release >= oldest:
            kept.append(extra)
        else:
            notes.append(f"{extra} is left out, with its tests: it needs {host.named(oldest)}.")
    return Choice(pins, newest_python, kept, notes)


def _unmet_need(host: Host) -> str | None:
    if host.system not in OLDEST_RELEASE:
        return f"Linux or macOS, and this is {host.system}. On Windows, use WSL 2"
    if host.system == "Darwin" and host.processor != "arm64":
        return "Apple silicon and an arm64 Python: torch has no wheels for Intel Macs. Use Docker"
    if host.system == "Linux" and host.processor not in ("x86_64", "aarch64"):
        return f"an x86_64 or aarch64 processor: torch has no wheels for {host.processor}"
    if host.release < (oldest := OLDEST_RELEASE[host.system]):
        found = host.named(host.release) if host.release else "another C library"
        return f"{host.named(oldest)} or later, and this machine has {found}. Use Docker"
    return None


def _gpu_notes(host: Host, pins: str) -> list[str]:
    """Return the remedy for each kind of GPU that the pinned torch cannot use."""
    if pins not in (nvidia.CUDA_12_PINS, nvidia.CUDA_13_PINS):
        return []  # the user's own pins: the probe will say what their torch can use
    cuda_12 = "12" if host.processor == "x86_64" else None
    torch_cuda = cuda_12 if pins == nvidia.CUDA_12_PINS else "13"
    unusable = [gpu for gpu in host.gpus if not nvidia.runs(gpu, pins, host.processor)]
    meanwhile = " Until then lmkiln uses the CPU." if len(unusable) == len(host.gpus) else ""
    return [
        nvidia.remedy(gpu, torch_cuda, host.processor) + meanwhile
        for gpu in dict.fromkeys(unusable)
    ]


def major_minor(version: str) -> tuple[int, ...]:
    """Parse a version: "13.6.1" gives (13, 6), "14" gives (14, 0), and "" gives ()."""
    numbers = [int(number) for number in re.findall(r"\d+", version)]
    return (*numbers, 0)[:2] if numbers else ()


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
