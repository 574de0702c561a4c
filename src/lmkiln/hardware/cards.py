"""Well-known cards from their makers' data sheets, for predictions about a machine not at hand."""

import re
from dataclasses import dataclass

from lmkiln.errors import LmkilnError, suggest
from lmkiln.hardware.machine import Device, Machine


@dataclass(frozen=True)
class Card:
    name: str
    memory_mib: int
    capability: int
    shared_memory_bytes: int
    tflops: float  # dense, in half precision with fp32 accumulation

    def machine(self, count: int = 1) -> Machine:
        card = Device(
            type="cuda",
            name=self.name,
            memory_bytes=self.memory_mib * 2**20,
            capability=self.capability,
            shared_memory_bytes=self.shared_memory_bytes,
            native_bf16=self.capability >= 80,
        )
        return Machine(
            system="Linux x86_64",
            torch="assumed",
            triton="assumed",
            compiler="assumed",
            cores=8,
            cpu=Device(type="cpu", name="host", memory_bytes=64 * 2**30),
            accelerators=[card] * count,
        )


CARDS = {
    "t4": Card("T4", 15_360, 75, 65_536, 65),
    "4070tisuper": Card("RTX 4070 Ti Super", 16_376, 89, 101_376, 88),
    "4090": Card("RTX 4090", 24_564, 89, 101_376, 165),
    "a6000": Card("RTX A6000", 49_140, 86, 101_376, 155),
    "a100": Card("A100 40GB", 40_960, 80, 166_912, 312),
    "h100": Card("H100 SXM", 81_559, 90, 232_448, 989),
}


def find_card(name: str) -> Card:
    key = re.sub(r"nvidia|geforce|rtx|[\s_-]", "", name.lower())
    if key not in CARDS:
        raise LmkilnError(
            f"There is no description of the card {name}.{suggest(key, CARDS)} "
            f"The cards are: {', '.join(CARDS)}."
        )
    return CARDS[key]
