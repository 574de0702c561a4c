"""For each operation, the table of its kernels: where each applies, and how to build it.

The operation's name is a key of `hardware` and of the plan. The tuner, the verifier and the GPU
check all read these tables, so a new kernel is a file in `kernels/` and a row here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from lmkiln.hardware.machine import Device
from lmkiln.hardware.plan import Plan
from lmkiln.kernels import masks
from lmkiln.kernels.block import BlockKernels
from lmkiln.kernels.fp8 import fp8_linear
from lmkiln.kernels.loss import RowKernel, torch_rows
from lmkiln.kernels.loss_polynomial import COMPILER_OPTIONS, polynomial_rows
from lmkiln.kernels.weights import add_linear
from lmkiln.model.shape import Shape

CONSUMER_SHARED_MEMORY = 101_376
STRIPS_CONTEXT = 512  # past it, their memory makes them a poor first guess
NO_HOOK = "It needs the model's hidden_states hook."


@dataclass(frozen=True)
class Site:
    """The device and the model that a kernel is wanted for."""

    device: Device
    shape: Shape
    no_compiler: str | None = None  # why nothing can be compiled, if so

    @property
    def has_flash(self) -> bool:
        """Whether it is a GPU with flash kernels, and on which Triton uses tensor cores."""
        return self.device.type == "cuda" and (self.device.capability or 80) >= 80

    @property
    def is_ampere_or_later(self) -> bool:
        return (self.device.capability or 0) >= 80

    @property
    def no_triton(self) -> str | None:
        on_gpu = self.device.type == "cuda"
        return self.no_compiler or (None if on_gpu else "It needs a CUDA or ROCm GPU.")


@dataclass(frozen=True)
class Kernel:
    build: Callable[[Plan], Any]
    why_not: Callable[[Site], str | None] = lambda site: None
    lead: Callable[[Site], int] = lambda site: 0  # the highest is the likeliest winner
    gpu_precisions: tuple[str, ...] | None = None  # if it cannot take every one there
    splits: bool = True  # whether it works on a tensor-parallel rank's part
    compiles: Callable[[Plan], bool] = lambda plan: False  # by torch.compile, in many seconds

    def suits(self, plan: Plan) -> bool:
        takes = self.gpu_precisions if plan.device == "cuda" else None
        return plan.precision in (takes or [plan.precision]) and (
            self.splits or plan.tensor_parallel == 1
        )


def _attention(kernel: Callable[..., Any], applies: Callable[[Site], bool], **row: Any) -> Kernel:
    def why_not(site: Site) -> str | None:
        return None if applies(site) else "It has no such kernel for this model."

    return Kernel(lambda plan: kernel, why_not, **row)


def _sdpa(backend: str, applies: Callable[[Site], bool], **row: Any) -> Kernel:
    return _attention(partial(masks.sdpa_kernel, backend=backend), applies, **row)


def _flex(tiles: dict[str, int] | None, lead: Callable[[Site], int]) -> Kernel:
    return _attention(
        partial(masks.flex_kernel, tiles=tiles),
        lambda site: site.has_flash and not site.no_compiler,
        lead=lambda site: site.shape.has_boundaries * lead(site),
        compiles=lambda plan: True,
    )


def _torch_loss(plan: Plan) -> RowKernel:
    if not plan.compile:
        return torch_rows
    if plan.device != "cpu":
        return torch.compile(torch_rows, dynamic=False, fullgraph=True)
    return torch.compile(polynomial_rows, dynamic=False, fullgraph=True, options=COMPILER_OPTIONS)


def _triton_loss(plan: Plan) -> RowKernel:
    from lmkiln.kernels.loss_triton import triton_rows

    return triton_rows


def _why_not_triton_loss(site: Site) -> str | None:
    counts = site.shape.counts
    return site.no_triton or (NO_HOOK if counts and not counts.chunked_loss else None)


def _torch_block(plan: Plan) -> BlockKernels:
    return BlockKernels(linear=fp8_linear) if plan.precision == "fp8" else BlockKernels()


def _triton_block(plan: Plan) -> BlockKernels:
    from lmkiln.kernels.fused import activation, convolution, heads, norm

    return BlockKernels(
        partial(norm.read_stream, keeps_input=plan.recompute or plan.divides_model),
        heads.split_heads,
        convolution.gated_convolution,
        activation.activate,
        add_linear=add_linear,
    )


def _triton_mlp_block(plan: Plan) -> BlockKernels:
    from lmkiln.kernels.fused.mlp import add_mlp

    return replace(_triton_block(plan), add_mlp=add_mlp)


def _why_not_triton_mlp_block(site: Site) -> str | None:
    if not site.is_ampere_or_later or site.shape.dropout or site.shape.lora_rank:
        return "It needs an NVIDIA GPU of compute capability 8.0, and no dropout or adapters."
    return _why_not_triton_block(site)


def _why_not_triton_block(site: Site) -> str | None:
    if site.shape.is_custom or site.shape.architecture.norm == "layer":
        return f"It has no kernels for {site.shape.arch}."
    return site.no_triton


HALF = ("fp8", "bf16", "fp16")
KERNELS: dict[str, dict[str, Kernel]] = {
    "attention": {
        # On a GPU, flash takes no mask, and varlen would wait to count the documents.
        "flash": _sdpa(
            "flash",
            lambda at: at.device.type == "cpu" or (at.has_flash and not at.shape.has_boundaries),
            gpu_precisions=HALF,
        ),
        "cudnn": _sdpa(
            "cudnn",
            lambda at: at.is_ampere_or_later,
            lead=lambda at: at.device.capability == 90,
            gpu_precisions=HALF,
        ),
        "efficient": _sdpa("efficient", lambda at: at.device.type == "cuda"),
        "varlen": _attention(
            masks.varlen_kernel,
            lambda at: at.is_ampere_or_later and not at.shape.has_boundaries,
            gpu_precisions=HALF,
        ),
        "strips": _attention(
            masks.strips_kernel,
            lambda at: at.device.type == "cpu",
            lead=lambda at: at.shape.context <= STRIPS_CONTEXT,
        ),
        "flex-small": _flex(masks.SMALL_TILES, lambda at: 3),
        "flex": _flex(
            None,
            lambda at: 4 if (at.device.shared_memory_bytes or 0) > CONSUMER_SHARED_MEMORY else 2,
        ),
        "math": _sdpa("math", lambda at: True),
    },
    "loss": {
        "triton": Kernel(_triton_loss, _why_not_triton_loss, splits=False),
        "torch": Kernel(_torch_loss, compiles=lambda plan: plan.compile),
    },
    "block": {
        # fp16's scaling and FP8's are left to the compiler, which fuses them with their neighbours.
        "triton-mlp": Kernel(
            _triton_mlp_block, _why_not_triton_mlp_block, gpu_precisions=("bf16",), splits=False
        ),
        "triton": Kernel(
            _triton_block,
            _why_not_triton_block,
            lead=lambda at: -bool(at.shape.dropout or at.shape.lora_rank),  # it fuses neither
            gpu_precisions=("bf16", "tf32", "fp32"),
            splits=False,
        ),
        "torch": Kernel(_torch_block, compiles=lambda plan: plan.compile),
    },
}


def offered(operation: str, site: Site) -> list[Any]:
    """Name the operation's kernels that apply there, the likeliest winner first."""
    table = KERNELS[operation]
    names = (name for name, kernel in table.items() if not kernel.why_not(site))
    return sorted(names, key=lambda name: -table[name].lead(site))


def kernel_of(operation: str, plan: Plan) -> Kernel:
    name = getattr(plan, operation)
    return KERNELS[operation]["math" if name == "own" else name]  # a user's model will not call it


def unsuited(plan: Plan) -> list[str]:
    """Name the operations whose kernels cannot run in the plan's precision and layout."""
    return [operation for operation in KERNELS if not kernel_of(operation, plan).suits(plan)]
