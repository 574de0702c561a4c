"""What is known of this machine. It is measured once for each fingerprint, and cached.

Only a machine that is new, or has changed, makes this module import torch.
"""

import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from lmkiln.console import detail, flops, size, warn
from lmkiln.errors import LmkilnError
from lmkiln.files import cache_folder, digest, write_text
from lmkiln.hardware import host, nvidia
from lmkiln.hardware.host import COMPILER_REMEDY
from lmkiln.hardware.machine import Machine, Probe, read_probe

METHOD = 3  # the version of the measurements: a cached probe of another is not used


def cache_path(machine: Machine | str) -> Path:
    """Return the file for the probe of a machine, or of a fingerprint."""
    fingerprint = machine if isinstance(machine, str) else machine.fingerprint
    return cache_folder() / "probes" / f"{fingerprint}-{METHOD}.json"


def _fingerprint_note() -> Path:
    """Return the file that holds this machine's fingerprint. Its name changes with the machine."""
    visible = sorted(item for item in os.environ.items() if "VISIBLE_DEVICES" in item[0])
    gpus = [nvidia.gpus(), visible, sorted(map(str, Path("/dev/dri").glob("render*")))]
    system = [platform.node(), psutil.boot_time(), host.cores(), host.memory_bytes()]
    software = [host.compiler(), sys.prefix, host.version_of("torch"), host.version_of("triton")]
    return cache_folder() / "probes" / f"seen-{digest([gpus, system, software])[:16]}"


def known_probe() -> Probe | None:
    """Return the cached probe, if nothing has changed since torch last described the machine."""
    with suppress(OSError, LmkilnError):
        return read_probe(cache_path(_fingerprint_note().read_text()))
    return None


def probe() -> Probe:
    """Measure this machine once and cache it, so that probe.json changes only when it does."""
    if known := known_probe():
        return known
    from lmkiln.hardware.discovery import discover, measure

    machine = discover()
    if not machine.problems:  # a repair might change nothing that is visible without torch
        with suppress(OSError):
            write_text(_fingerprint_note(), machine.fingerprint)
    with suppress(LmkilnError):  # absent, or of another version: measured again below
        return read_probe(cache_path(machine))
    detail("Measuring this machine, once.")
    result = measure(machine)
    if result.all_reduce is None or result.all_reduce.bytes_per_second:  # a fault may be repaired
        result.write(cache_path(machine))
    return result


def forget_probe() -> None:
    """Have the next probe describe and measure the machine again."""
    from lmkiln.hardware.discovery import discover

    _fingerprint_note().unlink(missing_ok=True)
    cache_path(discover()).unlink(missing_ok=True)


def require_usable_gpus(device: str) -> None:
    """Refuse to choose a recipe for the CPU only because torch cannot use this machine's GPU."""
    if device != "auto" or known_probe():  # which never has problems
        return
    from lmkiln.hardware.discovery import discover

    if (machine := discover()).problems and not machine.accelerators:
        raise LmkilnError(
            f"{' '.join(machine.problems)} To size a model for the CPU anyway, first use "
            "`lmkiln set hardware.device=cpu`."
        )


def is_current(path: Path) -> bool:
    """Return whether a file holds what the probe stage would write there."""
    with suppress(LmkilnError):
        return read_probe(path) == known_probe()
    return False


def write_probe(path: Path) -> None:
    """Probe this machine, store the result and show it."""
    if not (result := known_probe()):
        is_unused = "torch" not in sys.modules  # a user's edit of the stage may have used it
        from lmkiln.hardware.isolation import forking_from_here

        with forking_from_here(is_unused):
            result = probe()
    result.write(path)
    show(result)


def show(result: Probe) -> None:
    machine = result.machine
    devices = (*machine.accelerators, machine.cpu)
    for device, speed in zip(devices, (*result.accelerators, result.cpu), strict=True):
        cores = f", {machine.cores} cores" if device.type == "cpu" else ""
        rates = ", ".join(f"{p} {flops(rate)}" for p, rate in speed.matmul_flops.items())
        detail(f"{device.type}: {device.name}{cores}, {size(device.memory_bytes)}; {rates}")
    for kind, link in result.links.items():
        detail(f"{kind} link: {link}")
    show_warnings(result)


def show_warnings(result: Probe) -> None:
    machine = result.machine
    for problem in machine.problems:
        warn(problem)
    if machine.compiler is None:
        warn(f"Without a compiler, training runs uncompiled, which is slower. {COMPILER_REMEDY}")
    for failure in result.all_reduce.failures if result.all_reduce else []:
        warn(f"The GPUs failed an all-reduce with {failure}.")
