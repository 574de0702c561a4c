"""Attention kernels that skip what a mask hides: FlexAttention, and `varlen_attn`."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.kernels.attention import Attend, Mask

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
        k, v = (x.repeat_interleave(heads // x.size(1), dim=1) for x in (k, v))
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))  # [tokens, heads, size]
        out = varlen_attn(q, k, v, starts, starts, length, length, **options)
        assert isinstance(out, Tensor)
        return out.view(batch, length, heads, -1).transpose(1, 2)

    return attend
