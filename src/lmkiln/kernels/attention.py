"""Causal attention: its masks, the reference, and the kernels that use plain PyTorch.

A kernel takes a `Mask`, and returns a function of the queries, keys and values. It computes exactly
that mask, or raises. Queries are [batch, heads, time, head_size]. Keys and values may have fewer
heads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

STRIP_ROWS = 128  # shorter strips skip more scores, and lose more than that in small matmuls

SDPA_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


@dataclass(frozen=True)
class Mask:
    """Always causal; optionally also within a window, and within a document."""

    length: int
    window: int | Tensor | None = None  # how many positions a query sees, its own included
    documents: Tensor | None = None  # [batch, length]: ids that rise along each row

    @property
    def is_causal(self) -> bool:
        """Whether the mask is plainly causal, with no window and no documents."""
        return self.window is None and self.documents is None

    def allows(self, batch: Tensor, head: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
        allowed = key <= query
        if self.window is not None:
            allowed = allowed & (query - key < self.window)
        if self.documents is not None:
            allowed = allowed & (self.documents[batch, query] == self.documents[batch, key])
        return allowed

    def dense(self, device: torch.device) -> Tensor | None:
        """Return booleans that broadcast to [batch, heads, query, key]; None if plainly causal."""
        if self.is_causal:
            return None
        rows = torch.arange(1 if self.documents is None else len(self.documents), device=device)
        positions = torch.arange(self.length, device=device)
        return self.allows(rows.view(-1, 1, 1, 1), None, positions[:, None], positions[None, :])

    def first_keys(self, device: torch.device) -> Tensor:
        """Return the first key that each query sees, as [batch or 1, length]."""
        window = self.length if self.window is None else self.window
        first = (torch.arange(1, self.length + 1, device=device)[None] - window).clamp(min=0)
        if self.documents is not None:
            first = first.maximum(torch.searchsorted(self.documents, self.documents))
        return first.int()

    def boundaries(self, batch: int, device: torch.device) -> Tensor:
        """Return where each document starts in the flattened rows, and then the total length."""
        if self.documents is None:
            return torch.arange(batch + 1, dtype=torch.int32, device=device) * self.length
        starts = torch.ones(batch * self.length + 1, dtype=torch.bool, device=device)
        starts[:-1].view(batch, -1)[:, 1:] = self.documents[:, 1:] != self.documents[:, :-1]
        return starts.nonzero()[:, 0].int()


AttentionKernel = Callable[[Mask, torch.device], Attend]


def reference_attention(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None = None) -> Tensor:
    """Compute plain attention. `allowed[..., i, j]` lets query i see key j; causal by default."""
    k, v = _repeat_heads(k, q), _repeat_heads(v, q)
    if allowed is None:
        allowed = _causal(q, k)
    scores: Tensor = q @ k.mT / q.size(-1) ** 0.5
    return scores.masked_fill(~allowed, -torch.inf).softmax(-1) @ v


def inference_attention(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None = None) -> Tensor:
    """Attend with PyTorch's choice of kernel. The queries are the keys' last positions."""
    k, v = _repeat_heads(k, q), _repeat_heads(v, q)
    if allowed is not None:
        return scaled_dot_product_attention(q, k, v, allowed)
    if q.size(2) == k.size(2):
        return scaled_dot_product_attention(q, k, v, is_causal=True)
    return scaled_dot_product_attention(q, k, v, _causal(q, k) if q.size(2) > 1 else None)


def reference_kernel(mask: Mask, device: torch.device) -> Attend:
    return partial(reference_attention, allowed=mask.dense(device))


def inference_kernel(mask: Mask, device: torch.device) -> Attend:
    return partial(inference_attention, allowed=mask.dense(device))


def backend_kernel(mask: Mask, device: torch.device, dtype: torch.dtype, backend: str) -> Attend:
    """Use exactly that backend of PyTorch's SDPA."""
    if (allowed := mask.dense(device)) is not None:  # or each layer would make and keep a bias
        allowed = torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)
    return partial(_sdpa, backend=backend, allowed=allowed)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, backend: str, allowed: Tensor | None) -> Tensor:
    if backend != "flash":  # only flash takes grouped heads on every device and version
        k, v = _repeat_heads(k, q), _repeat_heads(v, q)
    with sdpa_kernel(SDPA_BACKENDS[backend]):
        return scaled_dot_product_attention(
            q, k, v, allowed, is_causal=allowed is None, enable_gqa=k.size(1) != q.size(1)
        )


def strips_kernel(mask: Mask, device: torch.device, dtype: torch.dtype) -> Attend:
    return partial(_in_strips, allowed=mask.dense(device))


def _in_strips(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None) -> Tensor:
    hidden = ~(_causal(q, k) if allowed is None else allowed)
    bias = q.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    out: Tensor = _Strips.apply(q, _repeat_heads(k, q), _repeat_heads(v, q), bias)
    return out


class _Strips(torch.autograd.Function):
    """Attention by matmuls, for a strip of queries at a time, against the keys up to its end.

    It keeps the weights for the backward pass, which at short contexts beats a CPU's flash kernel.
    Autograd would pad each strip's gradient to the full length, and transpose the keys' gradient.
    """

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


def _repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    groups = q.size(1) // x.size(1)
    return x if groups == 1 else x.repeat_interleave(groups, dim=1)


def _causal(q: Tensor, k: Tensor) -> Tensor:
    everything = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=q.device)
    return everything.tril(k.size(2) - q.size(2))
