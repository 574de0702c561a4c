"""What the NVIDIA driver says, and which torch build suits it.

It imports only the standard library, because `make setup` runs it before anything is installed:
as a program, it prints the name of the constraints file for this machine.
"""

import shutil
import subprocess
from typing import NamedTuple

CUDA_13_DRIVER, CUDA_13_CAPABILITY = 580, 75  # torch 2.11 and later
CUDA_12_DRIVER, CUDA_12_CAPABILITY = 525, 70  # torch 2.10


class Card(NamedTuple):
    name: str
    driver: str
    capability: int | None

    def reaches(self, driver: int, capability: int) -> bool:
        return int(self.driver.split(".")[0]) >= driver and (self.capability or 0) >= capability


def cards() -> list[Card]:
    """Every card that the driver sees, whether or not torch can use it."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    query = [program, "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except subprocess.SubprocessError as error:
        reason = error.output.strip() if isinstance(error, subprocess.CalledProcessError) else ""
        return [Card(f"NVIDIA card (nvidia-smi fails: {reason or error})", "0", None)]
    rows = [line.rsplit(", ", 2) for line in answer.stdout.splitlines() if line.count(", ") >= 2]
    return [
        Card(name, driver, round(float(capability) * 10) if capability[:1].isdigit() else None)
        for name, driver, capability in rows
    ]


def constraints_file(found: list[Card]) -> str:
    needs_cuda_12 = any(
        card.reaches(CUDA_12_DRIVER, CUDA_12_CAPABILITY)
        and not card.reaches(CUDA_13_DRIVER, CUDA_13_CAPABILITY)
        for card in found
    )
    return "constraints-cuda12.txt" if needs_cuda_12 else "constraints.txt"


def remedy(card: Card, torch_cuda: str | None) -> str:
    """What to do about a card that the driver sees and torch cannot use."""
    if card.capability is not None and card.capability < CUDA_12_CAPABILITY:
        advice = "No supported torch runs on a card older than the V100."
    elif not card.reaches(CUDA_12_DRIVER, 0):
        advice = f"Install NVIDIA driver {CUDA_12_DRIVER} or later, and reboot."
    elif torch_cuda is None:
        advice = "This torch is built for the CPU only. `make setup` installs a CUDA build."
    elif not card.reaches(CUDA_13_DRIVER, CUDA_13_CAPABILITY) and not torch_cuda.startswith("12"):
        advice = (
            f"This torch is built for CUDA {torch_cuda}, and with driver {card.driver} that card "
            "needs CUDA 12. Run `make setup`, or install torch==2.10.0."
        )
    else:
        advice = "Check CUDA_VISIBLE_DEVICES, and that a container was started with `--gpus all`."
    return f"torch cannot use the {card.name}. {advice}"


if __name__ == "__main__":
    print(constraints_file(cards()))
