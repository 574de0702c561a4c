"""The MLP with its activation inside the matmuls, so that the neurons are read back less often.

Forward, the activation follows the first matmul in its registers. Backward, the activation's
derivative follows the second's. Whether that beats cuBLAS and a separate kernel depends on the GPU.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmkiln.kernels.fused.activation import GATED, activated, store_gradients
from lmkiln.kernels.weights import add_product, cast, grad_sum

ROWS, COLUMNS, STAGES, WARPS = 128, 128, 3, 8


@triton.jit
def mlp_matmul(
    x: tl.tensor,  # [COUNT, WIDTH]: the MLP's input, or the gradient of its output
    weight: tl.tensor,  # of the first matmul, or of the second
    inputs: tl.tensor,  # of the activation: written forward, and read backward
    out: tl.tensor,  # the activation, or the gradient of its inputs
    BACKWARD: tl.constexpr,
    GATED: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    NEURONS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Neighbouring programs take the same rows, which they find in the cache beside the weight.
    ACROSS: tl.constexpr = (NEURONS + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    depths = tl.arange(0, DEPTH)
    left = x + rows % COUNT * WIDTH + depths[None, :]  # past an edge, they wrap and are not stored
    if BACKWARD:
        right = weight + depths[:, None] * NEURONS + columns % NEURONS
    else:
        right = weight + depths[:, None] + columns % NEURONS * WIDTH
    first = tl.zeros((ROWS, COLUMNS), tl.float32)
    second = first
    for start in range(0, WIDTH, DEPTH):
        within = depths + start < WIDTH
        a = tl.load(left + start, mask=within[None, :], other=0.0)
        places = right + start * (NEURONS if BACKWARD else 1)
        first = tl.dot(a, tl.load(places, mask=within[:, None], other=0.0), first)
        if GATED and not BACKWARD:
            b = tl.load(places + NEURONS * WIDTH, mask=within[:, None], other=0.0)
            second = tl.dot(a, b, second)

    inside = (rows < COUNT) & (columns < NEURONS)
    wide = rows * NEURONS * (2 if GATED else 1) + columns
    if BACKWARD:
        store_gradients(inputs + wide, out + wide, first, inside, GATED, NEURONS)
    else:
        tl.store(inputs + wide, first, mask=inside)
        if GATED:
            tl.store(inputs + wide + NEURONS, second, mask=inside)
        tl.store(out + rows * NEURONS + columns, activated(first, second, GATED), mask=inside)


@cache
def _depth(device: torch.device, dtype: torch.dtype) -> int:
    """Return the depth of a tile, such that STAGES of three tiles fit the GPU's shared memory."""
    if device.type != "cuda":
        return 32
    gpu: Any = torch.cuda.get_device_properties(device)
    shared = gpu.shared_memory_per_block_optin
    return next(
        n for n in (64, 32, 16) if STAGES * (ROWS + 2 * COLUMNS) * n * dtype.itemsize <= shared
    )


def add_mlp(stream: Tensor, x: Tensor, up: Tensor, down: Tensor, name: str) -> Tensor:
    """Add the MLP's output into the stream, in place. Both weights must have a `grad_sum`."""
    y: Tensor = _Mlp.apply(stream, x, up, down, GATED[name], grad_sum(up), grad_sum(down))
    return y


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, x: Tensor, up: Tensor, down: Tensor, gated: bool, *totals: Tensor
    ) -> Tensor:
        x, up, down = x.flatten(0, -2).contiguous(), cast(up, x.dtype), cast(down, x.dtype)
        inputs, neurons = x.new_empty(len(x), len(up)), x.new_empty(len(x), down.size(1))
        ctx.grid = (triton.cdiv(len(x), ROWS) * triton.cdiv(down.size(1), COLUMNS),)
        ctx.sizes = gated, len(x), *down.shape, ROWS, COLUMNS, _depth(x.device, x.dtype)
        ctx.totals = totals
        _launch(ctx, x, up, inputs, neurons, False)
        stream.view(x.shape).addmm_(neurons, down.T)
        ctx.save_for_backward(x, inputs, neurons, up, down)
        ctx.mark_dirty(stream)
        return stream

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, inputs, neurons, up, down), (of_up, of_down) = ctx.saved_tensors, ctx.totals
        flat = grad.contiguous().view(x.shape)
        add_product(of_down, flat.T, neurons)
        _launch(ctx, flat, down, inputs, of_inputs := torch.empty_like(inputs), True)
        add_product(of_up, of_inputs.T, x)
        return grad, (of_inputs @ up).view(grad.shape), *[None] * 5


def _launch(ctx: Any, *arguments: Any) -> None:
    mlp_matmul[ctx.grid](*arguments, *ctx.sizes, num_warps=WARPS, num_stages=STAGES)
