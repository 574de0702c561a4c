"""From a plan's words to the functions that it names."""

import logging
from dataclasses import replace
from functools import cache, partial

import torch
from torch.utils.checkpoint import checkpoint

from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES
from lmkiln.kernels.attention import Attend
from lmkiln.kernels.loss_fp8 import Fp8Head, quantise
from lmkiln.kernels.loss_polynomial import COMPILER_OPTIONS, polynomial_rows
from lmkiln.kernels.masks import Mask, attention_kernel
from lmkiln.model.transformer import Execution


def execution_of(plan: Plan, context: int, device: torch.device) -> Execution:
    dtype = DTYPES[plan.precision]
    kernel = "math" if plan.attention == "own" else plan.attention
    causal = attention_kernel(kernel, Mask(context), device)

    def attention(mask: Mask, device: torch.device) -> Attend:
        return causal if mask.is_causal else attention_kernel(kernel, mask, device, dtype)

    execution = Execution(dtype, attention, fixed_shapes=plan.has_fixed_shapes)
    if plan.compile:
        # One block is compiled and serves every layer, so the cost does not grow with depth.
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # "No CUDA runtime"
        compiled = cache(partial(torch.compile, fullgraph=True, dynamic=False))
        execution = replace(execution, run_block=compiled(execution.run_block), fuse=compiled)
        # A user's model may have graph breaks.
        execution = replace(execution, compile_model=cache(partial(torch.compile, dynamic=False)))
        if device.type == "cpu":
            rows = torch.compile(
                polynomial_rows, dynamic=False, fullgraph=True, options=COMPILER_OPTIONS
            )
        else:
            rows = compiled(execution.loss_rows)
        execution = replace(execution, loss_rows=rows)
    if plan.precision == "fp8":
        head = partial(Fp8Head, quantise=execution.fuse(quantise))
        execution = replace(execution, head_matmuls=head)
    if plan.loss == "triton":
        from lmkiln.kernels.loss_triton import triton_rows

        execution = replace(execution, loss_rows=triton_rows)
    if plan.recompute:
        run_block = partial(
            checkpoint, execution.run_block, use_reentrant=False, preserve_rng_state=False
        )
        execution = replace(execution, run_block=run_block, recompute=True)
    return execution
