"""Attention by plain matmuls, a strip of queries at a time, each against the keys up to its end.

It keeps the weights for the backward pass. At short contexts that beats a CPU's flash kernel.
"""

from typing import Any

import torch
from torch import Tensor

STRIP_ROWS = 128  # shorter strips skip more scores, and lose more than that in small matmuls


def attend_in_strips(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Attend in strips of queries, skipping the keys after each.

    `bias` broadcasts to the scores, [batch, heads, query, key]. It must hide later keys.
    """
    out: Tensor = _Strips.apply(q, k, v, bias)
    return out


class _Strips(torch.autograd.Function):
    """Autograd would pad each strip's gradient to the full length, and transpose the keys'."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        shape, weights, outputs = q.shape, [], []
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        for start, end in _spans(q.size(1)):
            products = (q[:, start:end] @ k[:, :end].mT).unflatten(0, shape[:2])
            scores = torch.add(bias[..., start:end, :end], products, alpha=shape[3] ** -0.5)
            weights.append(scores.softmax(-1).flatten(0, 1))
            outputs.append(weights[-1] @ v[:, :end])
        ctx.save_for_backward(q, k, v, *weights)
        return torch.cat(outputs, dim=1).view(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *weights = ctx.saved_tensors
        shape, grad = grad.shape, grad.flatten(0, 1)
        grad_q, grad_k, grad_v = [], [], []
        for (start, end), weight in zip(_spans(q.size(1)), weights, strict=True):
            grad_weight = grad[:, start:end] @ v[:, :end].mT
            grad_scores = torch._softmax_backward_data(grad_weight, weight, -1, weight.dtype)
            grad_q.append(grad_scores @ k[:, :end])
            grad_k.append(grad_scores.mT @ q[:, start:end])
            grad_v.append(weight.mT @ grad[:, start:end])
        scale = q.size(2) ** -0.5
        grads = torch.cat(grad_q, dim=1) * scale, _added(grad_k) * scale, _added(grad_v)
        return *(x.view(shape) for x in grads), None


def _spans(length: int) -> list[tuple[int, int]]:
    rows = min(STRIP_ROWS, -(-length // 2))
    return [(start, min(start + rows, length)) for start in range(0, length, rows)]


def _added(prefixes: list[Tensor]) -> Tensor:
    """Sum tensors that end with the first strip, with the second, and so on."""
    pieces = []
    for index, (start, end) in enumerate(_spans(prefixes[-1].size(1))):
        first, *others = (prefix[:, start:end] for prefix in prefixes[index:])
        pieces.append(sum(others, first))
    return torch.cat(pieces, dim=1)
