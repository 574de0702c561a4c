"""What the NVIDIA driver says, and which torch build suits it.

The set-up uses it before anything is installed, so it needs only the standard library of Python
3.8. As a program, it prints the name of the constraints file for this machine's GPUs.
"""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
from typing import NamedTuple

CUDA_13_DRIVER, CUDA_13_CAPABILITY = 580, 75  # torch 2.11 and later
CUDA_12_DRIVER, CUDA_12_CAPABILITY = 525, 70  # torch 2.10, on x86-64: on aarch64 it has no CUDA
CUDA_13_PINS, CUDA_12_PINS = "constraints.txt", "constraints-cuda12.txt"
PROCESSOR = platform.machine()


class Gpu(NamedTuple):
    name: str
    driver: str
    capability: int | None

    def reaches(self, driver: int, capability: int) -> bool:
        return int(self.driver.split(".")[0]) >= driver and (self.capability or 0) >= capability


def gpus() -> list[Gpu]:
    """Return every GPU that the driver sees, whether or not torch can use it."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    query = [program, "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except subprocess.SubprocessError as error:
        reason = error.output.strip() if isinstance(error, subprocess.CalledProcessError) else ""
        return [Gpu(f"NVIDIA GPU (nvidia-smi fails: {reason or error})", "0", None)]
    rows = [line.rsplit(", ", 2) for line in answer.stdout.splitlines() if line.count(", ") >= 2]
    return [
        Gpu(name, driver, round(float(capability) * 10) if capability[:1].isdigit() else None)
        for name, driver, capability in rows
    ]


def runs(gpu: Gpu, pins: str, processor: str) -> bool:
    """Return whether the torch in that constraints file can use the GPU."""
    if pins == CUDA_12_PINS:
        return processor == "x86_64" and gpu.reaches(CUDA_12_DRIVER, CUDA_12_CAPABILITY)
    return gpu.reaches(CUDA_13_DRIVER, CUDA_13_CAPABILITY)


def constraints_file(found: list[Gpu], processor: str = PROCESSOR) -> str:
    """Return the newest pins, unless some GPU works only with the older ones."""
    needs_cuda_12 = any(
        runs(gpu, CUDA_12_PINS, processor) and not runs(gpu, CUDA_13_PINS, processor)
        for gpu in found
    )
    return CUDA_12_PINS if needs_cuda_12 else CUDA_13_PINS


def remedy(gpu: Gpu, torch_cuda: str | None, processor: str = PROCESSOR) -> str:
    """Say what to do about a GPU that the driver sees and torch cannot use."""
    is_old = gpu.capability is not None and gpu.capability < CUDA_12_CAPABILITY
    if is_old and "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        advice = "In Kaggle, choose the T4: Settings > Accelerator > GPU T4 x2."
    elif is_old:
        advice = "A GPU older than the V100 needs torch's CUDA 12.6 build: see docs/install.md."
    elif processor != "x86_64" and not gpu.reaches(CUDA_13_DRIVER, CUDA_13_CAPABILITY):
        advice = f"On {processor} it needs driver {CUDA_13_DRIVER} or later, and a T4 or newer."
    elif not gpu.reaches(CUDA_12_DRIVER, 0):
        advice = f"Install NVIDIA driver {CUDA_12_DRIVER} or later, and reboot."
    elif torch_cuda is None:
        advice = "This torch is built for the CPU only. `make setup` installs a CUDA build."
    elif not gpu.reaches(CUDA_13_DRIVER, CUDA_13_CAPABILITY) and not torch_cuda.startswith("12"):
        advice = (
            f"This torch is built for CUDA {torch_cuda}, and with driver {gpu.driver} that GPU "
            "needs CUDA 12. Run `make setup`, or install torch==2.10.0."
        )
    else:
        advice = "Check CUDA_VISIBLE_DEVICES, and that a container was started with `--gpus all`."
    return f"torch cannot use the {gpu.name}. {advice}"


if __name__ == "__main__":
    print(constraints_file(gpus()))
