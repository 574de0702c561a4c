"""A projection's three matmuls in FP8, with one scale for each tensor.

Activations and weights are e4m3, and gradients are e5m2, for its range. Each is scaled to its
largest value, but for the logits' gradient: that is never above 1, so its scale is fixed.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.kernels.weights import cast, grad_sum, linear

ALIGNMENT = 16  # cuBLAS wants every side of an FP8 matmul to be a multiple of it
NARROWEST = 64  # of a weight's sides. An adapter's matmuls cost less than their scaling would
LOGITS_SCALE = 2.0**-15
VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2

# Values by rows, the same by columns, and the scale that restores them. An FP8 matmul takes its
# first factor by rows and its second by columns, and each tensor here is used both ways.
Quantised = tuple[Tensor, Tensor, Tensor]


def quantise(x: Tensor, dtype: torch.dtype = VALUES, fixed: float | None = None) -> Quantised:
    if fixed is None:
        scale = x.abs().amax().float().clamp(min=1e-20) / torch.finfo(dtype).max
    else:
        scale = x.new_full((), fixed, dtype=torch.float32)
    spare = -len(x) % ALIGNMENT
    values = ((F.pad(x, (0, 0, 0, spare)) if spare else x).float() / scale).to(dtype)
    return values, values.T.contiguous().T, scale


def _product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.bfloat16)


class Fp8Head:
    """`loss.Head` in FP8. `quantise` may be the compiled function."""

    def __init__(self, weight: Tensor, quantise: Callable[..., Quantised] = quantise) -> None:
        self.quantise = quantise
        self.by_rows, self.by_columns, self.scale = quantise(weight)

    def logits(self, hidden: Tensor) -> Tensor:
        by_rows, _, scale = self.quantise(hidden.detach())
        return _product(by_rows, scale, self.by_rows.T, self.scale)[: len(hidden)]

    def backward(self, grad_logits: Tensor, hidden: Tensor, grad_head: Tensor | None) -> Tensor:
        by_rows, by_columns, scale = self.quantise(grad_logits, GRADIENTS, LOGITS_SCALE)
        if grad_head is not None:
            grad_head += _product(by_columns.T, scale, *self.quantise(hidden.detach())[1:])
        return _product(by_rows, scale, self.by_columns, self.scale)[: len(hidden)]


def fp8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`weights.linear` in FP8, if this is training and the weight is wide enough."""
    is_wide = all(side >= NARROWEST and side % ALIGNMENT == 0 for side in weight.shape)
    if not (is_wide and torch.is_grad_enabled()):
        return linear(x, weight)
    y: Tensor = _Fp8Linear.apply(x.flatten(0, -2), weight, cast(weight, x.dtype), grad_sum(weight))
    return y.view(*x.shape[:-1], -1)


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, values: Tensor, total: Any) -> Tensor:
        x_rows, x_columns, x_scale = quantise(x)
        rows, columns, scale = quantise(values)
        ctx.save_for_backward(x_columns, x_scale, columns, scale)
        ctx.total, ctx.is_trained = total, weight.requires_grad
        return _product(x_rows, x_scale, rows.T, scale)[: len(x)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_columns, x_scale, *weight = ctx.saved_tensors
        rows, columns, scale = quantise(grad, GRADIENTS)
        grad_weight = _product(columns.T, scale, x_columns, x_scale) if ctx.is_trained else None
        if ctx.total is not None:
            ctx.total.add_(grad_weight)
            grad_weight = None
        return _product(rows, scale, *weight)[: len(grad)], grad_weight, None, None
