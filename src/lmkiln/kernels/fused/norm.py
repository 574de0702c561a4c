"""`block.read_stream`: RMSNorm with a gain, or with the token shift.

It returns a stream that the branch's last matmul may add into, which saves a kernel for the sum.
With a gain, the backward pass needs only the norm's output, so that stream can be the input itself.
The stream's gradient comes back through here, and is added as the norm's is written.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmkiln.kernels.block import NormWeights, Previous
from lmkiln.kernels.fused.tiles import (
    follows_of,
    linked,
    load,
    load_taps,
    store_sum,
    tile_rows,
    tiling,
)

TILE = 2048  # values


@triton.jit
def _load_gain(gain: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Keep the gain off zero, by far less than any rounding, so that it can be divided out."""
    values = load(gain + columns, columns < WIDTH)
    return tl.where(tl.abs(values) < 1e-20, 1e-20, values)


@triton.jit
def _scale(x: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + EPS)


@triton.jit
def norm_forward(
    stream: tl.tensor,
    gain: tl.tensor,
    taps: tl.tensor,
    follows: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    copy: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
    TIME: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)[None, :]
    for step in range(STEPS):
        rows = tile_rows(step, ROWS, STEPS)
        places, inside = rows * WIDTH + columns, (rows < COUNT) & (columns < WIDTH)
        x = load(stream + places, inside)
        scale = _scale(x, EPS, WIDTH)
        y = x * scale
        if gain is not None:
            y *= _load_gain(gain, columns, WIDTH)
        if taps is not None:
            now, one_back, two_back = load_taps(taps, columns, WIDTH)
            sees = inside & linked(follows, rows, COUNT, TIME)
            first = load(stream + places - WIDTH, sees)
            second = load(
                stream + places - 2 * WIDTH, sees & linked(follows, rows - 1, COUNT, TIME)
            )
            y += now * y + one_back * first * _scale(first, EPS, WIDTH)
            y += two_back * second * _scale(second, EPS, WIDTH)
        tl.store(out + places, y, mask=inside)
        tl.store(scales + rows, scale, mask=rows < COUNT)
        if copy is not None:
            tl.store(copy + places, x, mask=inside)


@triton.jit
def norm_backward(
    saved: tl.tensor,  # the input if there are taps, and otherwise the output
    scales: tl.tensor,
    gain: tl.tensor,
    taps: tl.tensor,
    follows: tl.tensor,
    grad_out: tl.tensor,
    grad_stream: tl.tensor,
    grad_in: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
    TIME: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)[None, :]
    of_now = tl.zeros((ROWS, BLOCK), tl.float32)
    of_one_back, of_two_back = of_now, of_now
    for step in range(STEPS):
        rows = tile_rows(step, ROWS, STEPS)
        places, inside = rows * WIDTH + columns, (rows < COUNT) & (columns < WIDTH)
        unit, grad = load(saved + places, inside), load(grad_out + places, inside)
        passing, scale = load(grad_stream + places, inside), load(scales + rows, rows < COUNT)
        if gain is not None:
            gains = _load_gain(gain, columns, WIDTH)
            unit *= 1 / gains
            of_now += grad * unit
            grad *= gains
        if taps is not None:
            now, one_back, two_back = load_taps(taps, columns, WIDTH)
            seen = inside & linked(follows, rows + 1, COUNT, TIME)
            first = load(grad_out + places + WIDTH, seen)
            seen &= linked(follows, rows + 2, COUNT, TIME)
            second = load(grad_out + places + 2 * WIDTH, seen)
            unit *= scale
            of_now += grad * unit
            of_one_back += first * unit
            of_two_back += second * unit
            grad += now * grad + one_back * first + two_back * second
        grad -= unit * (tl.sum(grad * unit, 1)[:, None] / WIDTH)
        tl.store(grad_in + places, passing + scale * grad, mask=inside)
    if gain is not None:
        store_sum(sums, 0, of_now, columns, 1, WIDTH)
    if taps is not None:
        store_sum(sums, 0, of_two_back, columns, 3, WIDTH)
        store_sum(sums, 1, of_one_back, columns, 3, WIDTH)
        store_sum(sums, 2, of_now, columns, 3, WIDTH)


def read_stream(
    x: Tensor,
    norm: NormWeights,
    taps: Tensor | None,
    shift: Previous,
    dtype: torch.dtype,
    *,
    keeps_input: bool,
) -> tuple[Tensor, Tensor]:
    """Unless it `keeps_input`, the stream that it returns may be `x`, which is then overwritten."""
    assert x.dtype == dtype and norm.bias is None and (norm.gain is None or taps is None)
    copies = keeps_input or taps is not None
    found: tuple[Tensor, Tensor] = _Norm.apply(x, norm.gain, taps, shift, norm.eps, copies)
    return found


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Any, taps: Any, shift: Previous, eps: float, copies: bool
    ) -> tuple[Tensor, Tensor]:
        assert x.is_contiguous()
        block = triton.next_power_of_2(width := x.size(-1))
        ctx.programs, sizes = tiling(x, max(1, TILE // block))
        warps = min(16, max(4, block // 512))
        ctx.sizes = sizes | {"WIDTH": width, "BLOCK": block, "num_warps": warps}
        y, scales = torch.empty_like(x), x.new_empty(x.shape[:2], dtype=torch.float32)
        copy = torch.empty_like(x) if copies else None
        weights = gain, taps, None if taps is None else follows_of(shift)
        norm_forward[(ctx.programs,)](x, *weights, y, scales, copy, eps, **ctx.sizes)
        ctx.save_for_backward(y if taps is None else x, scales, *weights)
        if copy is None:
            ctx.mark_dirty(x)
        return y, x if copy is None else copy

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_stream: Tensor) -> tuple[Tensor | None, ...]:
        saved, _, gain, taps, _ = tensors = ctx.saved_tensors
        weight, grad_in = taps if gain is None else gain, torch.empty_like(saved)
        sums = None
        if weight is not None:
            sums = saved.new_empty(ctx.programs, *weight.shape, dtype=torch.float32)
        grads = grad_out.contiguous(), grad_stream.contiguous(), grad_in
        norm_backward[(ctx.programs,)](*tensors, *grads, sums, **ctx.sizes)
        total = None if sums is None else sums.sum(0)
        return grad_in, *(None if x is None else total for x in (gain, taps)), None, None, None
