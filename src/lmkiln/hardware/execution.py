"""From a plan's words to the functions that it names."""

import logging
from dataclasses import replace
from functools import cache, partial

import torch
from torch.utils.checkpoint import checkpoint

from lmkiln.hardware.kernels import kernel_of
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES
from lmkiln.kernels.attention import Attend
from lmkiln.kernels.fp8 import Fp8Head, quantise
from lmkiln.kernels.masks import Mask
from lmkiln.model.transformer import Execution


def execution_of(plan: Plan, context: int, device: torch.device) -> Execution:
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
        whole_model = cache(partial(torch.compile, dynamic=False))  # a user's may have graph breaks
        execution = replace(execution, fuse=compiled, compile_model=whole_model)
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
