"""What is worth trying on a machine: a pure function of its description and the user's pins."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from lmkiln.config import Auto
from lmkiln.distributed.layouts.limits import refusal
from lmkiln.errors import LmkilnError
from lmkiln.hardware.config import (
    Attention,
    DeviceType,
    HardwareConfig,
    LossKernel,
    MatmulLibrary,
    Precision,
)
from lmkiln.hardware.host import COMPILER_REMEDY
from lmkiln.hardware.links import Link
from lmkiln.hardware.machine import AllReduce, Device, Machine
from lmkiln.hardware.plan import Plan
from lmkiln.kernels import onednn
from lmkiln.kernels.loss_fp8 import ALIGNMENT
from lmkiln.tuning.workload import Workload

T = TypeVar("T")

HALF_ONLY = ("flash", "cudnn", "varlen")  # on a GPU, these take no fp32
FULL_WIDTH = ("fp32", "tf32")
CONSUMER_SHARED_MEMORY = 101_376
NO_HOOK = "It needs the model's hidden_states hook."
NO_SPLIT_TRITON = "hardware.loss is triton, which needs the whole vocabulary"
ASSUMED_LINK = Link(bytes_per_second=8e9, latency_seconds=2e-5)  # PCIe, where none was measured
STRIPS_CONTEXT = 512  # past it, their memory makes them a poor first guess


@dataclass(frozen=True)
class Options:
    """The choices for each part of a plan, the likeliest winner first."""

    base: Plan  # holds the parts that are not searched
    processes: Sequence[int]
    precision: Sequence[Precision]
    attention: Sequence[Attention | Literal["own"]]
    loss: Sequence[LossKernel]
    compile: Sequence[bool]
    recompute: Sequence[bool]
    shard: Sequence[bool]
    micro_batch: int | None  # if it is pinned
    memory_bytes: int  # of one GPU; or of the host, which its processes share
    matmul_flops: Mapping[Precision, float] = field(default_factory=dict)  # of one, if measured
    matmul: Sequence[MatmulLibrary] = ("default",)
    tensor_parallel: int | None = None  # if it is pinned
    pipeline_parallel: int | None = None
    link: Link = ASSUMED_LINK

    def memory_for(self, processes: int) -> int:
        return usable_memory(self.base.but(processes=processes), self.memory_bytes)

    def allows(self, plan: Plan) -> bool:
        needs_half = plan.device == "cuda" and plan.attention in HALF_ONLY
        if needs_half and plan.precision in FULL_WIDTH:
            return False
        splits_loss = plan.tensor_parallel > 1 and plan.loss == "triton"
        return not splits_loss and not (plan.shard and plan.processes == 1)


def usable_memory(plan: Plan, free_bytes: int) -> int:
    """Return the bytes for one process's tensors, less headroom for libraries and traffic."""
    if plan.device == "cpu":
        usable = int(0.8 * free_bytes / plan.processes) - 2**29
    else:
        usable = int(0.95 * free_bytes) - (2**30 if plan.processes > 1 else 2**29)
    return max(0, min(usable, plan.memory_limit or usable))


def options_for(
    workload: Workload,
    pins: HardwareConfig,
    machine: Machine,
    all_reduce: AllReduce | None = None,
    matmul_flops: Mapping[Precision, float] | None = None,
    matmul_libraries: Sequence[MatmulLibrary] = ("default",),
    link: Link | None = None,
) -> Options:
    require_layout(workload, pins)
    kind = machine.best_device if pins.device == "auto" else pins.device
    if not (devices := machine.devices(kind)):
        found = " ".join(machine.problems) or f"Its best is {machine.best_device}."
        raise LmkilnError(f"hardware.device is {kind}, and this machine has none. {found}")
    weakest = min(devices, key=lambda device: (device.native_bf16, device.capability or 0))
    no_compiler = _why_not_compile(machine, kind)
    no_triton = no_compiler or (None if kind == "cuda" else "It needs a CUDA or ROCm GPU.")

    def choose(key: str, pin: Auto | T, offered: Sequence[T], why_not: str | None) -> Sequence[T]:
        if isinstance(pin, str) and pin == "auto":
            return offered
        if pin not in offered and why_not is not None:
            raise LmkilnError(
                f"hardware.{key} is {str(pin).lower()}, which cannot work on the {weakest.name}. "
                f"{why_not} Set it to auto."
            )
        return [pin]

    attention = _attention(weakest, can_compile=not no_compiler)
    if kind == "cpu" and workload.shape.context <= STRIPS_CONTEXT:
        attention.sort(key=lambda name: name != "strips")
    if workload.shape.has_boundaries and kind == "cuda":
        # Flash takes no mask, and varlen would wait for the device to count the documents.
        attention = [name for name in attention if name not in ("flash", "varlen")]
        attention.sort(key=lambda name: not name.startswith("flex"))
    kernels: Sequence[Attention | Literal["own"]] = attention
    if counts := workload.shape.counts:
        kernels = ["own"]
        if pins.attention != "auto":
            raise LmkilnError(
                f"{workload.shape.arch} computes its own attention. Set hardware.attention to auto."
            )
        no_triton = no_triton or (None if counts.chunked_loss else NO_HOOK)
    losses: list[LossKernel] = ["torch"] if no_triton else ["triton", "torch"]
    if pins.precision != "auto" and (why := _why_not_precision(pins.precision, weakest, workload)):
        choose("precision", pins.precision, [], why)
    libraries: Sequence[MatmulLibrary] = matmul_libraries if kind == "cpu" else ["default"]
    if pins.matmul == "onednn" and not (kind == "cpu" and onednn.is_usable()):
        choose("matmul", pins.matmul, [], "It needs a CPU with AVX-512 and without AMX.")
    options = Options(
        base=Plan(
            device=kind,
            memory_limit=None if pins.memory_gb == "auto" else int(pins.memory_gb * 2**30),
            peer_to_peer=all_reduce.peer_to_peer if all_reduce else True,
        ),
        processes=_processes(workload, pins, machine, kind, all_reduce),
        precision=choose("precision", pins.precision, weakest.precisions, None),
        attention=choose(
            "attention", pins.attention, kernels, f"It has {', '.join(attention)} for this model."
        ),
        loss=choose("loss", pins.loss, losses, no_triton),
        compile=choose(
            "compile", pins.compile, [False] if no_compiler else [False, True], no_compiler
        ),
        recompute=choose("recompute", pins.recompute, [False, True], None),
        shard=choose("shard", pins.shard, [False, True], None),
        micro_batch=None if pins.micro_batch == "auto" else pins.micro_batch,
        memory_bytes=min(device.memory_bytes for device in devices),
        matmul_flops=matmul_flops or {},
        matmul=choose("matmul", pins.matmul, libraries, None),
        tensor_parallel=None if pins.tensor_parallel == "auto" else pins.tensor_parallel,
        pipeline_parallel=None if pins.pipeline_parallel == "auto" else pins.pipeline_parallel,
        link=link or ASSUMED_LINK,
    )
    if kind == "cuda" and pins.precision in FULL_WIDTH and pins.attention in HALF_ONLY:
        raise LmkilnError(
            f"hardware.attention {pins.attention} cannot run in hardware.precision "
            f"{pins.precision} on a GPU. Set one of them to auto."
        )
    return options


def require_layout(workload: Workload, pins: HardwareConfig) -> None:
    """Refuse a pinned layout that cannot hold the model."""
    tensor, pipeline = pins.pinned_layout
    if problem := refusal(workload.shape, workload.optimizer, tensor, pipeline):
        raise LmkilnError(problem)
    if tensor > 1 and pins.loss == "triton":
        raise LmkilnError(
            f"hardware.tensor_parallel is {tensor}, but {NO_SPLIT_TRITON}. Set one of them to auto."
        )


def _why_not_precision(precision: Precision, device: Device, workload: Workload) -> str | None:
    """Say why the device cannot use a precision, if so. A CPU emulates all but TF32."""
    emulates = device.type == "cpu"
    if precision == "bf16" and not (device.native_bf16 or emulates):
        return "It has no bf16."
    if precision == "tf32" and not device.has_tf32:
        return "TF32 needs an NVIDIA GPU of compute capability 8.0 or later."
    if precision == "fp8" and not (device.has_fp8 or emulates):
        return "FP8 needs an NVIDIA GPU of compute capability 8.9 or later."
    if precision == "fp8" and (counts := workload.shape.counts) and not counts.chunked_loss:
        return NO_HOOK
    if precision == "fp8" and workload.shape.width % ALIGNMENT:
        return f"FP8 needs a model.width that is a multiple of {ALIGNMENT}."
    return None


def _why_not_compile(machine: Machine, kind: DeviceType) -> str | None:
    if machine.compiler is None:
        return f"There is no compiler. {COMPILER_REMEDY}"
    if kind == "cuda" and machine.triton is None:
        return "Triton is not installed."
    return None


def _attention(device: Device, *, can_compile: bool) -> list[Attention]:
    if device.type == "cpu":
        return ["flash", "strips", "math"]
    if device.type == "mps":
        return ["math"]
    flex: list[Attention] = ["flex", "flex-small"] if can_compile else []
    if (device.shared_memory_bytes or 0) <= CONSUMER_SHARED_MEMORY:
        flex.reverse()
    if device.capability is None:  # ROCm
        return ["flash", "efficient", *flex, "math"]
    if device.capability < 80:  # no flash kernels, and Triton uses no tensor cores
        return ["efficient", "math"]
    return ["flash", "cudnn", "efficient", "varlen", *flex, "math"]


def _processes(
    workload: Workload,
    pins: HardwareConfig,
    machine: Machine,
    kind: DeviceType,
    all_reduce: AllReduce | None,
) -> list[int]:
    gpus, together = len(machine.devices(kind)), math.prod(pins.pinned_layout)
    layout = f"hardware.tensor_parallel times hardware.pipeline_parallel is {together}"
    if pins.processes != "auto":
        if kind != "cpu" and pins.processes > gpus:
            raise LmkilnError(
                f"hardware.processes is {pins.processes}, each needs a GPU of its own, and this "
                f"machine has {gpus}. Set it to auto."
            )
        if pins.processes % together:
            raise LmkilnError(
                f"{layout}, which does not divide hardware.processes ({pins.processes}). "
                "Set one of them to auto."
            )
        counts = [pins.processes]
    elif together > 1:
        if kind != "cpu" and together > gpus:
            raise LmkilnError(
                f"{layout}, each needs a GPU of its own, and this machine has {gpus}. "
                "Set them to auto."
            )
        shares = 1 + (pins.shard is True) if kind == "cpu" else gpus // together
        counts = [together * min(shares, workload.sequences)]
    elif kind == "cpu":  # threads share small matmuls badly, so processes can win
        counts = [1, min(workload.sequences, machine.cores, max(2, machine.cores // 4))]
    else:
        counts = [min(gpus, workload.sequences), 1]
    if kind == "cuda" and counts[0] > 1 and all_reduce and not all_reduce.bytes_per_second:
        raise LmkilnError(
            f"The GPUs cannot add up their gradients ({'; '.join(all_reduce.failures)}). Check "
            "the driver and the IOMMU and ACS settings, or use one: hardware.processes=1."
        )
    if pins.shard is True and not (counts := [count for count in counts if count > together]):
        needs = "several processes" + f" for each of the layout's {together}" * (together > 1)
        raise LmkilnError(f"hardware.shard is true, which needs {needs}. Set it to auto.")
    return list(dict.fromkeys(counts))
