"""Well-known GPUs, for predictions about a machine not at hand.

Sizes and peaks are from data sheets. Speeds are measured or published: see docs/checking.md.
"""

import re
from dataclasses import dataclass

from lmkiln.errors import LmkilnError, suggest
from lmkiln.hardware.machine import Device, Link, Machine
from lmkiln.hardware.plan import Precision

Range = tuple[float, float]  # the slow end, then the fast one

GPT2_FLOPS = 854e6  # a token of the 124M model that the published runs train
# Shares of a data sheet's peak.
HALF_UTILISATION = (0.2, 0.7)  # the span of all the GPUs below
FP32_UTILISATION = (0.39, 0.55)  # runs on a T4 and on an A100
LINK_UTILISATION, LINK_LATENCY = 0.5, 2e-5  # assumed: of the link's peak, and in seconds


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_mib: int
    capability: int
    shared_memory_bytes: int
    tflops: float  # dense, in half precision with fp32 accumulation
    fp32_tflops: float | None = None  # without tensor cores
    link_gb: float = 16  # a second, each way, to another GPU
    gpt2_tokens_per_second: Range | None = None  # of one GPU, compiled, in half precision
    scaled_from: str | None = None  # the GPU on which that speed was measured, if not this one
    is_measured: bool = False  # whether that speed is lmkiln's own

    @property
    def half_flops(self) -> Range:
        """The FLOP/s that training reaches in bf16 or fp16."""
        if self.gpt2_tokens_per_second:
            return scaled(self.gpt2_tokens_per_second, GPT2_FLOPS)
        return scaled(HALF_UTILISATION, self.tflops * 1e12)

    @property
    def fp32_flops(self) -> Range:
        """The FLOP/s that training reaches in fp32. An unknown peak is in an A100's proportion."""
        return scaled(FP32_UTILISATION, self.peak_flops["fp32"])

    @property
    def link(self) -> Link:
        speed = LINK_UTILISATION * self.link_gb * 1e9
        return Link(bytes_per_second=speed, latency_seconds=LINK_LATENCY)

    @property
    def peak_flops(self) -> dict[Precision, float]:
        half, full = self.tflops * 1e12, (self.fp32_tflops or self.tflops / 16) * 1e12
        return {"bf16": half, "fp16": half, "tf32": half / 2, "fp32": full}

    def machine(self, count: int = 1) -> Machine:
        gpu = Device(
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
            accelerators=[gpu] * count,
        )


GPUS = {
    "t4": Gpu("T4", 15_360, 75, 65_536, 65, 8.1, 16, (16e3, 24e3), "A100"),
    "4070tisuper": Gpu(
        "RTX 4070 Ti Super", 16_376, 89, 101_376, 88, 44, 32, (50e3, 71e3), "RTX 4090"
    ),
    "4090": Gpu("RTX 4090", 24_564, 89, 101_376, 165, 83, 32, (94e3, 133e3)),
    "a6000": Gpu("RTX A6000", 49_140, 86, 101_376, 155, 39, 32, (71e3, 108e3), "A100"),
    "a100": Gpu("A100 40GB", 40_960, 80, 166_912, 312, 19.5, 300, (142e3, 218e3)),
    # lfm2's 454K and 502K tokens/s, at GPT-2's FLOPs a token.
    "h100": Gpu("H100 SXM", 81_559, 90, 232_448, 989, 67, 450, (424e3, 469e3), is_measured=True),
}


def scaled(ends: Range, factor: float) -> Range:
    return ends[0] * factor, ends[1] * factor


def find_gpu(name: str) -> Gpu:
    key = re.sub(r"nvidia|geforce|rtx|[\s_-]", "", name.lower())
    if key not in GPUS:
        raise LmkilnError(
            f"There is no description of the GPU {name}.{suggest(key, GPUS)} "
            f"The GPUs are: {', '.join(GPUS)}."
        )
    return GPUS[key]
