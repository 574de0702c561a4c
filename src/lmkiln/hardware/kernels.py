"""For each operation, the table of its kernels: where each applies, and how to build it.

The operation's name is a key of `hardware` and of the plan. The tuner, the verifier and the GPU
check all read these tables, so a new kernel is a file in `kernels/` and a row here.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from lmkiln.hardware.machine import Device
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES
from lmkiln.kernels.attention import (
    SMALL_TILES,
    Attend,
    Mask,
    backend_kernel,
    flex_kernel,
    strips_kernel,
    varlen_kernel,
)
from lmkiln.kernels.block import BlockKernels
from lmkiln.kernels.fp8 import Fp8Head, fp8_linear, quantise
from lmkiln.kernels.loss import RowKernel, torch_rows
from lmkiln.kernels.loss_polynomial import COMPILER_OPTIONS, polynomial_rows
from lmkiln.kernels.weights import add_linear
from lmkiln.model.protocol import Execution
from lmkiln.model.shape import Shape

CONSUMER_SHARED_MEMORY = 101_376
STRIPS_CONTEXT = 512  # at longer contexts, strips need too much memory to be the first guess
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
    priority: Callable[[Site], int] = lambda site: 0  # the highest is the likeliest winner
    gpu_precisions: tuple[str, ...] | None = None  # the only ones that it takes on a GPU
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
    return _attention(partial(backend_kernel, backend=backend), applies, **row)


def _flex(tiles: dict[str, int] | None, priority: Callable[[Site], int]) -> Kernel:
    return _attention(
        partial(flex_kernel, tiles=tiles),
        lambda site: site.has_flash and not site.no_compiler,
        priority=lambda site: site.shape.needs_mask * priority(site),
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
    return site.no_triton or (None if site.shape.traits.chunks_loss else NO_HOOK)


def _torch_block(plan: Plan) -> BlockKernels:
    return BlockKernels(linear=fp8_linear) if plan.precision == "fp8" else BlockKernels()


def _triton_block(plan: Plan) -> BlockKernels:
    from lmkiln.kernels.fused import convolution, heads, mlp, norm

    return BlockKernels(
        partial(norm.read_stream, keeps_input=plan.recompute or plan.divides_model),
        heads.split_heads,
        convolution.gated_convolution,
        mlp.activate,
        add_linear=add_linear,
        add_mlp=mlp.add_mlp if plan.block == "triton-mlp" else None,
    )


def _why_not_triton_mlp_block(site: Site) -> str | None:
    if not site.is_ampere_or_later or site.shape.dropout or site.shape.lora_rank:
        return "It needs an NVIDIA GPU of compute capability 8.0, and no dropout or adapters."
    return _why_not_triton_block(site)


def _why_not_triton_block(site: Site) -> str | None:
    if not site.shape.traits.fuses_blocks:
        return f"It has no kernels for {site.shape.arch}."
    return site.no_triton


HALF = ("fp8", "bf16", "fp16")
KERNELS: dict[str, dict[str, Kernel]] = {
    "attention": {
        # On a GPU, flash takes no mask, and varlen would wait to count the documents.
        "flash": _sdpa(
            "flash",
            lambda at: at.device.type == "cpu" or (at.has_flash and not at.shape.needs_mask),
            gpu_precisions=HALF,
        ),
        "cudnn": _sdpa(
            "cudnn",
            lambda at: at.is_ampere_or_later,
            priority=lambda at: at.device.capability == 90,
            gpu_precisions=HALF,
        ),
        "efficient": _sdpa("efficient", lambda at: at.device.type == "cuda"),
        "varlen": _attention(
            varlen_kernel,
            lambda at: at.is_ampere_or_later and not at.shape.needs_mask,
            gpu_precisions=HALF,
        ),
        "strips": _attention(
            strips_kernel,
            lambda at: at.device.type == "cpu",
            priority=lambda at: at.shape.context <= STRIPS_CONTEXT,
        ),
        "flex-small": _flex(SMALL_TILES, lambda at: 3),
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
            _triton_block, _why_not_triton_mlp_block, gpu_precisions=("bf16",), splits=False
        ),
        "triton": Kernel(
            _triton_block,
            _why_not_triton_block,
            priority=lambda at: -bool(at.shape.dropout or at.shape.lora_rank),  # it fuses neither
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
    return sorted(names, key=lambda name: -table[name].priority(site))


def kernel_of(operation: str, plan: Plan) -> Kernel:
    name = getattr(plan, operation)
    return KERNELS[operation]["math" if name == "own" else name]  # a user's model will not call it


def unsuited(plan: Plan) -> list[str]:
    """Name the operations whose kernels cannot run in the plan's precision and layout."""
    return [operation for operation in KERNELS if not kernel_of(operation, plan).suits(plan)]


def execution_of(plan: Plan, context: int, device: torch.device) -> Execution:
    """Build the functions that a plan names."""
    dtype, kernel = DTYPES[plan.precision], kernel_of("attention", plan).build(plan)
    causal = kernel(Mask(context), device, dtype)

    def attention(mask: Mask, device: torch.device) -> Attend:
        found: Attend = causal if mask.is_causal else kernel(mask, device, dtype)
        return found

    execution = Execution(
        dtype,
        attention,
        loss_rows=kernel_of("loss", plan).build(plan),
        block=kernel_of("block", plan).build(plan),
        fixed_shapes=plan.has_fixed_shapes,
    )
    if plan.compile:
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # "No CUDA runtime"
        compiled = cache(partial(torch.compile, fullgraph=True, dynamic=False))
        with_breaks = cache(partial(torch.compile, dynamic=False))  # a user's model may have some
        execution = replace(execution, fuse=compiled, compile_model=with_breaks)
        if kernel_of("block", plan).compiles(plan):
            # One block is compiled and serves every layer, so the cost does not grow with depth.
            execution = replace(execution, run_block=compiled(execution.run_block))
    if plan.precision == "fp8":
        head = partial(Fp8Head, quantise=execution.fuse(quantise))
        execution = replace(execution, head_matmuls=head)
    if plan.recompute:
        run_block = partial(
            checkpoint, execution.run_block, use_reentrant=False, preserve_rng_state=False
        )
        execution = replace(execution, run_block=run_block, recompute=True)
    return execution
