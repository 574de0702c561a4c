"""The facts about a machine that plans are made from.

They are plain data, so that a GPU which is absent can be described, planned for and tested.
"""

import hashlib
from pathlib import Path

from lmkiln.config import Config
from lmkiln.console import size
from lmkiln.files import read_versioned, write_versioned
from lmkiln.hardware.plan import DeviceType, MatmulLibrary, Precision

VERSION = 1


class Link(Config):
    """The bandwidth and latency between ranks, as an all-reduce finds them."""

    bytes_per_second: float  # that each rank sends, while all do
    latency_seconds: float  # of one message

    def seconds(self, n_bytes: float, messages: float) -> float:
        return n_bytes / self.bytes_per_second + messages * self.latency_seconds

    def __str__(self) -> str:
        speed, latency = size(self.bytes_per_second), self.latency_seconds * 1e6
        return f"{speed}/s and a latency of {latency:,.0f} microseconds"


def ring_share(ranks: int) -> float:
    """Return the share of a tensor that each rank sends in an all-gather or a reduce-scatter.

    An all-reduce is one of each.
    """
    return 1 - 1 / ranks


class Device(Config):
    type: DeviceType
    name: str
    memory_bytes: int
    capability: int | None = None  # NVIDIA's, with 8.9 as 89
    gfx: str | None = None  # AMD's, such as gfx942
    shared_memory_bytes: int | None = None  # the most that one block may ask for
    driver: str | None = None
    native_bf16: bool = False

    @property
    def precisions(self) -> list[Precision]:
        """The precisions that the hardware itself has, the likely fastest first."""
        if self.native_bf16:
            return ["bf16", "tf32", "fp32"] if self.has_tf32 else ["bf16", "fp32"]
        return ["fp32"] if self.type == "cpu" else ["fp16", "fp32"]

    @property
    def has_tf32(self) -> bool:
        return (self.capability or 0) >= 80

    @property
    def has_fp8(self) -> bool:
        return (self.capability or 0) >= 89


class Machine(Config):
    system: str
    torch: str
    triton: str | None
    compiler: str | None  # None if torch.compile and Triton could not build their glue code
    cores: int
    cpu: Device
    accelerators: list[Device] = []
    peer_access: list[list[bool]] = []
    problems: list[str] = []  # each with its remedy

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]

    @property
    def best_device(self) -> DeviceType:
        return self.accelerators[0].type if self.accelerators else "cpu"

    def devices(self, kind: DeviceType) -> list[Device]:
        return [device for device in (*self.accelerators, self.cpu) if device.type == kind]


class Speed(Config):
    name: str
    free_memory_bytes: int
    matmul_flops: dict[Precision, float]  # by the fastest library
    memory_bytes_per_second: float
    matmul_libraries: list[MatmulLibrary] = ["default"]  # that are worth a trial, the fastest first


class AllReduce(Config):
    peer_to_peer: bool = True
    bytes_per_second: float | None = None
    failures: list[str] = []  # why each earlier attempt was given up


class Probe(Config):
    machine: Machine
    free_disk_bytes: int
    cpu: Speed
    accelerators: list[Speed] = []
    all_reduce: AllReduce | None = None  # with several GPUs
    links: dict[DeviceType, Link] = {}  # between its GPUs, or between two processes of its CPU

    def matmul_ceiling(self, kind: DeviceType, precision: Precision, processes: int) -> float:
        """Return the measured FLOP/s of such a plan's devices; 0 if the precision is emulated."""
        speeds = [self.cpu] if kind == "cpu" else self.accelerators[:processes]
        precision = "bf16" if precision == "fp8" else precision  # as most of its matmuls are
        return sum(speed.matmul_flops.get(precision, 0.0) for speed in speeds)

    def write(self, path: Path) -> None:
        content = {"fingerprint": self.machine.fingerprint, **self.model_dump()}
        write_versioned(path, VERSION, content)


def read_probe(path: Path) -> Probe:
    content = read_versioned(path, VERSION)
    del content["fingerprint"]
    return Probe(**content)
