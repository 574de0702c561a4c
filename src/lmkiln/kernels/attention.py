"""Causal attention: its masks, the reference, and every kernel of `hardware.attention`.

A kernel takes a `Mask`, and returns a function of the queries, keys and values. It computes exactly
that mask, or raises. Queries are [batch, heads, time, head_size]. Keys and values may have fewer
heads.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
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
# FlexAttention's default tiles can need more shared memory than consumer GPUs' 101,376 bytes.
SMALL_TILES = {
    "BLOCK_M": 64,
    "BLOCK_N": 64,
    "BLOCK_M1": 32,
    "BLOCK_N1": 64,
    "BLOCK_M2": 64,
    "BLOCK_N2": 32,
}
BLOCK = 128  # FlexAttention skips whole blocks of this many queries and keys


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


@cache
def _compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=False)


def flex_kernel(
    mask: Mask, device: torch.device, dtype: torch.dtype, tiles: dict[str, int] | None
) -> Attend:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention  # imports the compiler

    # The window is in this tensor's values, so nothing is compiled again as it grows.
    first, per_row, causal = mask.first_keys(device), mask.documents is not None, mask.is_causal
    shared = first[0]

    def allows(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if causal:
            return key <= query
        return (key <= query) & (key >= (first[batch, query] if per_row else shared[query]))

    tables = (block_tables if causal else _compiled(block_tables))(first)
    blocks = BlockMask(
        (mask.length, mask.length), **tables, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=allows
    )
    attend = _compiled(flex_attention)  # eager, it builds the whole score matrix
    return partial(attend, block_mask=blocks, enable_gqa=True, kernel_options=tiles)


def block_tables(first: Tensor) -> dict[str, Any]:
    """Build a `BlockMask`'s tables from `Mask.first_keys` at both ends of each block of queries.

    `create_block_mask` would evaluate every pair of positions, and sort. Here the blocks that one
    block sees are consecutive: some masked in part, then the full ones, then its own.
    """
    length = first.size(1)
    own = torch.arange(-(-length // BLOCK), device=first.device)
    # From here on, tensors are [batch, 1 for the heads, block]. A short last block is never full.
    first = F.pad(first, (0, -length % BLOCK), value=length)[:, None]
    first_seen = first[..., ::BLOCK] // BLOCK
    first_whole = (first[..., BLOCK - 1 :: BLOCK] + BLOCK - 1) // BLOCK
    full_from = first_whole.minimum(own)
    # For each block of keys, where the blocks of queries that see it, or all of it, end.
    seen_until = (first_seen[..., None, :] <= own[:, None]).sum(-1)
    full_until = (first_whole[..., None, :] <= own[:, None]).sum(-1).maximum(own + 1)

    def counting_from(start: Tensor) -> Tensor:
        return (start[..., None] + own).clamp(max=len(own) - 1)

    partial_keys = counting_from(first_seen)
    tables = {
        "kv_num_blocks": full_from - first_seen + 1,
        "kv_indices": partial_keys.where(partial_keys < full_from[..., None], own[:, None]),
        "full_kv_num_blocks": own - full_from,
        "full_kv_indices": counting_from(full_from),
        "q_num_blocks": seen_until - full_until + 1,
        "q_indices": counting_from(full_until - 1).where(own > 0, own[:, None]),
        "full_q_num_blocks": full_until - own - 1,
        "full_q_indices": counting_from((own + 1).expand_as(full_until)),
    }
    return {name: table.int().contiguous() for name, table in tables.items()}


def varlen_kernel(mask: Mask, device: torch.device, dtype: torch.dtype) -> Attend:
    from torch.nn.attention.varlen import varlen_attn

    back = -1 if mask.window is None else int(mask.window) - 1
    options: dict[str, Any] = {"window_size": (back, 0)}
    if "window_size" not in inspect.signature(varlen_attn).parameters:
        if mask.window is not None:
            raise NotImplementedError("varlen attention has sliding windows from torch 2.11")
        options = {"is_causal": True}
    known = None if mask.documents is None else mask.boundaries(len(mask.documents), device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, heads, length, _ = q.shape
        starts = mask.boundaries(batch, q.device) if known is None else known
        k, v = _repeat_heads(k, q), _repeat_heads(v, q)
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))  # [tokens, heads, size]
        out = varlen_attn(q, k, v, starts, starts, length, length, **options)
        assert isinstance(out, Tensor)
        return out.view(batch, length, heads, -1).transpose(1, 2)

    return attend
