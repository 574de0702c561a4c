"""From a plan's words to the functions that it names."""

from dataclasses import replace
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from lmkiln.hardware.plan import Plan
from lmkiln.hardware.ranks import DTYPES
from lmkiln.kernels.attention import Attend
from lmkiln.kernels.masks import Mask, attention_kernel
from lmkiln.model.transformer import Execution


def execution_of(plan: Plan, context: int, device: torch.device) -> Execution:
    causal = attention_kernel(plan.attention, Mask(context), device)

    def attention(mask: Mask, device: torch.device) -> Attend:
        return causal if mask.is_causal else attention_kernel(plan.attention, mask, device)

    execution = Execution(DTYPES[plan.precision], attention)
    if plan.compile:
        # One block is compiled and serves every layer, so the cost does not grow with depth.
        execution = replace(
            execution,
            run_block=torch.compile(execution.run_block, fullgraph=True, dynamic=False),
            loss_rows=torch.compile(execution.loss_rows, fullgraph=True, dynamic=False),
        )
    if plan.loss == "triton":
        from lmkiln.kernels.loss_triton import triton_rows

        execution = replace(execution, loss_rows=triton_rows)
    if plan.recompute:
        run_block = partial(
            checkpoint, execution.run_block, use_reentrant=False, preserve_rng_state=False
        )
        execution = replace(execution, run_block=run_block)
    return execution
