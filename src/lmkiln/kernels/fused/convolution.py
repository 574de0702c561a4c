"""`block.gated_convolution`. Neighbouring rows are read again, from the cache."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmkiln.kernels.block import Previous, Scaled
from lmkiln.kernels.fused.tiles import (
    follows_of,
    linked,
    load,
    load_taps,
    store_sum,
    tile_rows,
    tiling,
)

ROWS, BLOCK = 8, 128


@triton.jit
def _gated(before: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the values times their first gate. A row has that gate, the second, and the value."""
    return load(before, mask) * load(before + 2 * WIDTH, mask)


@triton.jit
def convolution(
    parts: tl.tensor,
    taps: tl.tensor,
    follows: tl.tensor,
    grad: tl.tensor,  # None in the forward pass
    out: tl.tensor,  # the result, or the gradient of the parts
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
    TIME: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    now, one_back, two_back = load_taps(taps, columns, WIDTH)
    of_now = tl.zeros((ROWS, BLOCK), tl.float32)
    of_one_back, of_two_back = of_now, of_now
    for step in range(STEPS):
        rows = tile_rows(step, ROWS, STEPS)
        inside = (rows < COUNT) & (columns < WIDTH)
        narrow, wide = rows * WIDTH + columns, rows * 3 * WIDTH + columns
        before, after = load(parts + wide, inside), load(parts + wide + WIDTH, inside)
        value = load(parts + wide + 2 * WIDTH, inside)
        sees = inside & linked(follows, rows, COUNT, TIME)
        first = _gated(parts + wide - 3 * WIDTH, sees, WIDTH)
        second = _gated(
            parts + wide - 6 * WIDTH, sees & linked(follows, rows - 1, COUNT, TIME), WIDTH
        )
        convolved = now * before * value + one_back * first + two_back * second
        if grad is None:
            tl.store(out + narrow, after * convolved, mask=inside)
        else:
            own = load(grad + narrow, inside)
            tl.store(out + wide + WIDTH, own * convolved, mask=inside)
            own *= after
            of_now += own * before * value
            of_one_back += own * first
            of_two_back += own * second
            seen = inside & linked(follows, rows + 1, COUNT, TIME)
            later = load(grad + narrow + WIDTH, seen) * load(parts + wide + 4 * WIDTH, seen)
            seen &= linked(follows, rows + 2, COUNT, TIME)
            latest = load(grad + narrow + 2 * WIDTH, seen) * load(parts + wide + 7 * WIDTH, seen)
            of_gated = now * own + one_back * later + two_back * latest
            tl.store(out + wide, of_gated * value, mask=inside)
            tl.store(out + wide + 2 * WIDTH, of_gated * before, mask=inside)
    if grad is not None:
        store_sum(sums, 0, of_two_back, columns, 3, WIDTH)
        store_sum(sums, 1, of_one_back, columns, 3, WIDTH)
        store_sum(sums, 2, of_now, columns, 3, WIDTH)


def gated_convolution(parts: Tensor, taps: Tensor, shift: Previous) -> Scaled:
    return _Convolution.apply(parts.contiguous(), taps, follows_of(shift)), None


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, taps: Tensor, follows: Tensor | None) -> Tensor:
        across = triton.cdiv(width := taps.size(1), BLOCK)
        programs, sizes = tiling(parts, ROWS, across)
        ctx.grid, ctx.sizes = (programs, across), sizes | {"WIDTH": width, "BLOCK": BLOCK}
        out = parts.new_empty(*parts.shape[:2], width)
        convolution[ctx.grid](parts, taps, follows, None, out, None, **ctx.sizes)
        ctx.save_for_backward(parts, taps, follows)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts, taps, follows = ctx.saved_tensors
        out = torch.empty_like(parts)
        sums = parts.new_empty(ctx.grid[0], *taps.shape, dtype=torch.float32)
        convolution[ctx.grid](parts, taps, follows, grad.contiguous(), out, sums, **ctx.sizes)
        return out, sums.sum(0), None
