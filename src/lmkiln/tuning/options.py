"""What is worth trying on a machine: a pure function of its description and the user's pins."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from lmkiln.distributed.layouts.limits import refusal
from lmkiln.errors import LmkilnError
from lmkiln.hardware.host import COMPILER_REMEDY
from lmkiln.hardware.kernels import KERNELS, NO_HOOK, Site, kernel_of, offered, unsuited
from lmkiln.hardware.machine import AllReduce, Device, Link, Machine
from lmkiln.hardware.plan import (
    Attention,
    BlockKernel,
    DeviceType,
    HardwareConfig,
    LossKernel,
    MatmulLibrary,
    Plan,
    Precision,
)
from lmkiln.kernels.fp8 import ALIGNMENT
from lmkiln.kernels.matmuls import onednn_is_usable
from lmkiln.tuning.workload import Workload

T = TypeVar("T")

ASSUMED_LINK = Link(bytes_per_second=8e9, latency_seconds=2e-5)  # PCIe, where none was measured


@dataclass(frozen=True)
class Options:
    """The choices for each part of a plan, the likeliest winner first."""

    base: Plan  # holds the parts that are not searched
    processes: Sequence[int]
    precision: Sequence[Precision]
    attention: Sequence[Attention | Literal["own"]]
    loss: Sequence[LossKernel]
    block: Sequence[BlockKernel]
    compile: Sequence[bool]
    graphs: Sequence[bool]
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
        is_alone = plan.shard and plan.processes == 1
        return not (unsuited(plan) or why_not_laid_out(plan) or is_alone)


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
    site, takes_masks = (
        Site(weakest, workload.shape, no_compiler),
        workload.shape.traits.takes_masks,
    )
    no_graphs = None if kind == "cuda" else "It needs a CUDA or ROCm GPU."

    def choose(key: str, offered: Sequence[T], why_not: str | None = None) -> Sequence[T]:
        """Return the pin or else all that is offered. Given `why_not`, other pins are refused."""
        if (pin := getattr(pins, key)) == "auto":
            return offered
        if pin not in offered and why_not is not None:
            raise LmkilnError(
                f"hardware.{key} is {str(pin).lower()}, which cannot work on the {weakest.name}. "
                f"{why_not} Set it to auto."
            )
        return [pin]

    def kernels(operation: str) -> Sequence[Any]:
        pin, names = getattr(pins, operation), offered(operation, site)
        why_not = pin != "auto" and KERNELS[operation][pin].why_not(site)
        return choose(operation, names, f"{why_not} It has {', '.join(names)}.")

    if not takes_masks and pins.attention != "auto":
        raise LmkilnError(
            f"{workload.shape.arch} computes its own attention. Set hardware.attention to auto."
        )
    if pins.precision != "auto" and (why := _why_not_precision(pins.precision, weakest, workload)):
        choose("precision", [], why)
    libraries: Sequence[MatmulLibrary] = matmul_libraries if kind == "cpu" else ["default"]
    if pins.matmul == "onednn" and not (kind == "cpu" and onednn_is_usable()):
        choose("matmul", [], "It needs a CPU with AVX-512 and without AMX.")
    options = Options(
        base=Plan(
            device=kind,
            memory_limit=None if pins.memory_gb == "auto" else int(pins.memory_gb * 2**30),
            peer_to_peer=all_reduce.peer_to_peer if all_reduce else True,
        ),
        processes=_processes(workload, pins, machine, kind, all_reduce),
        precision=choose("precision", weakest.precisions),
        attention=kernels("attention") if takes_masks else ["own"],
        loss=kernels("loss"),
        block=kernels("block"),
        graphs=choose("graphs", [False] if no_graphs else [True, False], no_graphs),
        compile=choose("compile", [False] if no_compiler else [False, True], no_compiler),
        recompute=choose("recompute", [False, True]),
        shard=choose("shard", [False, True]),
        micro_batch=None if pins.micro_batch == "auto" else pins.micro_batch,
        memory_bytes=min(device.memory_bytes for device in devices),
        matmul_flops=matmul_flops or {},
        matmul=choose("matmul", libraries),
        tensor_parallel=None if pins.tensor_parallel == "auto" else pins.tensor_parallel,
        pipeline_parallel=None if pins.pipeline_parallel == "auto" else pins.pipeline_parallel,
        link=link or ASSUMED_LINK,
    )
    for operation, table in KERNELS.items():
        pin, plan = getattr(pins, operation), options.base.but(precision=pins.precision)
        if "auto" not in (pin, pins.precision) and not table[pin].suits(plan):
            raise LmkilnError(
                f"hardware.{operation} {pin} cannot run in hardware.precision {pins.precision} "
                "on a GPU. Set one of them to auto."
            )
    return options


def require_layout(workload: Workload, pins: HardwareConfig) -> None:
    """Refuse a pinned layout that cannot hold the model."""
    tensor, pipeline = pins.pinned_layout
    if problem := refusal(workload.shape, workload.optimizer, tensor, pipeline):
        raise LmkilnError(problem)
    pinned = {key: getattr(pins, key) for key in (*KERNELS, "graphs")}
    plan = Plan(tensor_parallel=tensor, pipeline_parallel=pipeline, shard=pins.shard is True)
    plan = plan.but(**{key: pin for key, pin in pinned.items() if pin != "auto"})
    if problem := why_not_laid_out(plan):
        raise LmkilnError(f"With {plan.layout}, {problem}. Set one of those keys to auto.")


def why_not_laid_out(plan: Plan) -> str | None:
    """Say which of a plan's other parts rules its layout out, if any does."""
    if plan.graphs and plan.divides_model:
        return "hardware.graphs is true, which needs the whole model on each GPU"
    for operation in KERNELS if plan.tensor_parallel > 1 else ():
        if not kernel_of(operation, plan).splits:
            return f"hardware.{operation} is {getattr(plan, operation)}, which needs whole layers"
    return None


def _why_not_precision(precision: Precision, device: Device, workload: Workload) -> str | None:
    """Say why the device cannot use a precision, if so. A CPU emulates all but TF32."""
    emulates = device.type == "cpu"
    if precision == "bf16" and not (device.native_bf16 or emulates):
        return "It has no bf16."
    if precision == "tf32" and not device.has_tf32:
        return "TF32 needs an NVIDIA GPU of compute capability 8.0 or later."
    if precision == "fp8" and not (device.has_fp8 or emulates):
        return "FP8 needs an NVIDIA GPU of compute capability 8.9 or later."
    if precision == "fp8" and not workload.shape.traits.chunks_loss:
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
