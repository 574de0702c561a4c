"""Cores, memory and compiler, as a process inside a container really has them."""

import math
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

COMPILER_REMEDY = (
    "Install a C++ compiler and Python's headers (Debian and Ubuntu: apt install g++ python3-dev; "
    "macOS: xcode-select --install)."
)


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, in cgroup v2 and in v1's `controller`."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(group.lstrip("/"))
            yield from (mount / part for part in (relative, *relative.parents))


def _numbers(*files: Path) -> list[int]:
    """Read the limits in those files: none if they are absent or say `max` or -1."""
    words = [word for file in files if file.exists() for word in file.read_text().split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def cores(root: Path = Path("/")) -> int:
    """Count the physical cores that this process may use. Hyperthreads add no matmul speed."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    for folder in _cgroup_folders("cpu", root):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota := _numbers(*(folder / name for name in files))) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def memory_bytes(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().total]
    for folder in _cgroup_folders("memory", root):
        limits += _numbers(folder / "memory.max", folder / "memory.limit_in_bytes")
    return min(limits) >> 26 << 26  # the total moves by a few pages from one boot to the next


def free_memory_bytes() -> int:
    return min(psutil.virtual_memory().available, memory_bytes())


def cpu_info() -> tuple[str, bool]:
    """Return the CPU's name, and whether it has native bf16. Emulation is 26 times slower."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    flags = set(f"{fields.get('flags', '')} {fields.get('Features', '')}".split())
    name = fields.get("model name") or platform.processor() or platform.machine()
    return name, bool(flags & {"avx512_bf16", "amx_bf16", "bf16"})


def compiler() -> str | None:
    """Return the C++ compiler for torch.compile, if it and Python's headers are there."""
    default = "clang++" if sys.platform == "darwin" else "g++"
    program = shutil.which(os.environ.get("CXX", default))
    if program is None or not Path(sysconfig.get_path("include"), "Python.h").exists():
        return None
    answer = subprocess.run([program, "--version"], capture_output=True, text=True)
    return answer.stdout.partition("\n")[0] if answer.returncode == 0 else None


def version_of(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
