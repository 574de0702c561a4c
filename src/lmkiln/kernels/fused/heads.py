"""`block.split_heads`: the key shift, QK-norm, gains and rotation, and the values' mix.

A program takes one head. It holds the head as two halves, which the rotation pairs. The backward
pass writes straight into the parts of the projection's gradient, so nothing is concatenated.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmkiln.kernels.block import HeadWeights, Previous
from lmkiln.kernels.fused.tiles import follows_of, linked, load, store_sum, tile_rows, tiling

TILE = 1024  # values of each half


@triton.jit
def _halves(first: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> "tuple[tl.tensor, ...]":
    return load(first, mask), load(first + HALF, mask)


@triton.jit
def _unit(a: tl.tensor, b: tl.tensor, EPS: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Return what QK-norm multiplies each row by."""
    return 1.0 if EPS is None else tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * HALF) + EPS)


@triton.jit
def turn_heads(
    x: tl.tensor,  # the queries or the keys, within the projection's rows of STRIDE values
    rotary: tl.tensor,  # [cos and sin, POSITIONS, HALF]
    gain: tl.tensor,  # [HEADS, 2 HALF], as the mix is
    mix: tl.tensor,
    follows: tl.tensor,
    grad: tl.tensor,  # None in the forward pass
    out: tl.tensor,  # the result, or the gradient of x, laid out as x is
    sums: tl.tensor,  # [programs, HEADS, the gain's and the mix's, 2 HALF]
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    POSITIONS: tl.constexpr,
    COUNT: tl.constexpr,
    TIME: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    head, columns = tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    channels = head * 2 * HALF + columns
    gain_a, gain_b = 1.0, 1.0
    if gain is not None:
        gain_a, gain_b = _halves(gain + channels, columns < HALF, HALF)
    if mix is not None:
        mix_a, mix_b = _halves(mix + channels, columns < HALF, HALF)
    of_gain_a = tl.zeros((ROWS, BLOCK), tl.float32)
    of_gain_b, of_mix_a, of_mix_b = of_gain_a, of_gain_a, of_gain_a
    # A shifted key's gradient comes from its own row, and from the next.
    REACH: tl.constexpr = 1 + (mix is not None and grad is not None)
    for step in range(STEPS):
        own = tile_rows(step, ROWS, STEPS)
        result_a = tl.zeros((ROWS, BLOCK), tl.float32)
        result_b = result_a
        for ahead in tl.static_range(REACH):
            rows = own + ahead
            inside = (rows < COUNT) & (columns < HALF)
            sees = inside & linked(follows, rows, COUNT, TIME)
            a, b = _halves(x + rows * STRIDE + channels, inside, HALF)
            if mix is not None:
                last_a, last_b = _halves(x + (rows - 1) * STRIDE + channels, sees, HALF)
                change_a, change_b = last_a - a, last_b - b
                a, b = a + mix_a * change_a, b + mix_b * change_b
            scale = _unit(a, b, EPS, HALF)
            a, b = a * scale, b * scale
            angles = rotary + rows % POSITIONS * HALF + columns
            cos, sin = load(angles, inside), load(angles + POSITIONS * HALF, inside)
            if grad is None:
                a, b = a * gain_a, b * gain_b
                result_a, result_b = a * cos - b * sin, a * sin + b * cos
            else:
                places = grad + rows * HEADS * 2 * HALF + channels
                da, db = _halves(places, sees if ahead else inside, HALF)
                da, db = da * cos + db * sin, db * cos - da * sin
                if not ahead:
                    of_gain_a, of_gain_b = of_gain_a + da * a, of_gain_b + db * b
                da, db = da * gain_a, db * gain_b
                if EPS is not None:
                    along = tl.sum(da * a + db * b, 1)[:, None] / (2 * HALF)
                    da, db = scale * (da - along * a), scale * (db - along * b)
                if mix is None:
                    result_a, result_b = da, db
                elif ahead:
                    result_a, result_b = result_a + mix_a * da, result_b + mix_b * db
                else:
                    of_mix_a, of_mix_b = of_mix_a + da * change_a, of_mix_b + db * change_b
                    result_a, result_b = (1 - mix_a) * da, (1 - mix_b) * db
        places = out + own * (HEADS * 2 * HALF if grad is None else STRIDE) + channels
        tl.store(places, result_a, mask=(own < COUNT) & (columns < HALF))
        tl.store(places + HALF, result_b, mask=(own < COUNT) & (columns < HALF))
    if sums is not None:
        store_sum(sums, 4 * head, of_gain_a, columns, 4 * HEADS, HALF)
        store_sum(sums, 4 * head + 1, of_gain_b, columns, 4 * HEADS, HALF)
        store_sum(sums, 4 * head + 2, of_mix_a, columns, 4 * HEADS, HALF)
        store_sum(sums, 4 * head + 3, of_mix_b, columns, 4 * HEADS, HALF)


@triton.jit
def mix_values(
    own: tl.tensor,  # within the projection's rows of STRIDE values
    embedded: tl.tensor,
    mix: tl.tensor,
    grad: tl.tensor,  # None in the forward pass
    out: tl.tensor,  # the result, or the gradient of `own`, laid out as that is
    grad_embedded: tl.tensor,
    sums: tl.tensor,  # [programs, 2]
    COUNT: tl.constexpr,  # of values
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, strided = places < COUNT, places // WIDTH * STRIDE + places % WIDTH
    a, b = load(own + strided, inside), load(embedded + places, inside)
    mix_a, mix_b = tl.load(mix).to(tl.float32), tl.load(mix + 1).to(tl.float32)
    if grad is None:
        tl.store(out + places, mix_a * a + mix_b * b, mask=inside)
    else:
        passed = load(grad + places, inside)
        tl.store(out + strided, mix_a * passed, mask=inside)
        tl.store(grad_embedded + places, mix_b * passed, mask=inside)
        tl.store(sums + 2 * tl.program_id(0), tl.sum(passed * a))
        tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(passed * b))


def split_heads(
    qkv: Tensor, weights: HeadWeights, rotary: Tensor, values: Tensor | None, shift: Previous
) -> tuple[Tensor, Tensor, Tensor]:
    eps, query_gain, key_gain = None, weights.query_gain, None
    if weights.norms:
        (eps, gain, _), (_, key_gain, _) = weights.norms
        assert gain is None or query_gain is None
        query_gain = query_gain if gain is None else gain
    follows = None if weights.key_mix is None else follows_of(shift)
    fixed = weights.heads, eps, rotary.to(qkv.dtype).contiguous(), follows
    trained = query_gain, key_gain, weights.key_mix, values, weights.value_mix
    by_head = qkv.contiguous().unflatten(-1, (sum(weights.heads), -1))
    found: tuple[Tensor, Tensor, Tensor] = _Heads.apply(fixed, by_head, *trained)
    return found


class _Heads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fixed: Any, qkv: Tensor, *trained: Any) -> tuple[Tensor, ...]:
        query_gain, key_gain, key_mix, values, value_mix = trained
        ctx.fixed, (q, k, v) = fixed, qkv.split(fixed[0], dim=2)
        ctx.save_for_backward(qkv, *trained)
        _turn(fixed, q, query_gain, None, None, queries := q.new_empty(q.shape))
        _turn(fixed, k, key_gain, key_mix, None, keys := k.new_empty(k.shape))
        if values is None:
            return queries, keys, v
        _mix(v, values, value_mix, None, mixed := v.new_empty(v.shape))
        return queries, keys, mixed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        qkv, query_gain, key_gain, key_mix, values, value_mix = ctx.saved_tensors
        grad_q, grad_k, grad_v = (grad.contiguous() for grad in grads)
        whole = torch.empty_like(qkv)
        (q, k, v), (of_q, of_k, of_v) = (x.split(ctx.fixed[0], dim=2) for x in (qkv, whole))
        of_query_gain, _ = _turn(ctx.fixed, q, query_gain, None, grad_q, of_q)
        of_key_weights = _turn(ctx.fixed, k, key_gain, key_mix, grad_k, of_k)
        if values is None:
            of_v.copy_(grad_v)
        of_values = (None, None) if values is None else _mix(v, values, value_mix, grad_v, of_v)
        return None, whole, of_query_gain, *of_key_weights, *of_values


def _turn(
    fixed: Any, x: Tensor, gain: Tensor | None, mix: Tensor | None, grad: Tensor | None, out: Tensor
) -> list[Tensor | None]:
    """Launch `turn_heads`. Backward, it returns the gradients of the gain and of the mix."""
    (_, eps, rotary, follows), (heads, size), weights = fixed, x.shape[2:], (gain, mix)
    block = triton.next_power_of_2(size // 2)
    programs, sizes = tiling(x, max(1, TILE // block), heads)
    sums = None
    if grad is not None and any(weight is not None for weight in weights):
        sums = x.new_empty(programs, heads, 2, size, dtype=torch.float32)
    by_head = (None if w is None else w.expand(heads, size).contiguous() for w in weights)
    layout = heads, size // 2, block, x.stride(1), rotary.numel() // size
    turn_heads[programs, heads](
        x, rotary, *by_head, follows, grad, out, sums, eps, *layout, **sizes
    )
    return [
        None if sums is None or weight is None else sums[:, :, n].sum_to_size(weight.shape)
        for n, weight in enumerate(weights)
    ]


def _mix(
    own: Tensor, embedded: Tensor, mix: Tensor, grad: Tensor | None, out: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Launch `mix_values`. Backward, it returns the gradients of `embedded` and of the mix."""
    embedded, programs = embedded.contiguous(), triton.cdiv(own.numel(), 2 * TILE)
    of_embedded = None if grad is None else torch.empty_like(embedded)
    sums = None if grad is None else own.new_empty(programs, 2, dtype=torch.float32)
    layout = own.numel(), embedded.size(-1), own.stride(1), 2 * TILE
    mix_values[(programs,)](own, embedded, mix, grad, out, of_embedded, sums, *layout)
    return of_embedded, None if sums is None else sums.sum(0)
