"""`block.activate` for SwiGLU and squared ReLU, and an MLP that has them inside its matmuls.

In that MLP the activation follows the first matmul in its registers, and its derivative follows the
second's, so the neurons are read back less often. Whether that beats cuBLAS and a separate kernel
depends on the GPU. Both backward passes compute the gate again.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmkiln.kernels.block import Scaled
from lmkiln.kernels.fused.tiles import load
from lmkiln.kernels.weights import add_product, cast, grad_sum

BLOCK = 1024
GATED = {"swiglu": True, "relu2": False}  # a gated row has its gates, and then its values
ROWS, COLUMNS, STAGES, WARPS = 128, 128, 3, 8


@triton.jit
def activated(x: tl.tensor, value: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    positive = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    return x * tl.sigmoid(x) * value if GATED else positive * positive


@triton.jit
def store_gradients(
    inputs: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    inside: tl.tensor,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Store the gradient of the activation's inputs, given that of its result."""
    x = load(inputs, inside)
    if GATED:
        value, sigmoid = load(inputs + WIDTH, inside), tl.sigmoid(x)
        tl.store(out, grad * sigmoid * value * (1 + x * (1 - sigmoid)), mask=inside)
        tl.store(out + WIDTH, grad * sigmoid * x, mask=inside)
    else:
        tl.store(out, 2 * grad * tl.maximum(x, 0.0), mask=inside)


@triton.jit
def activation(
    x: tl.tensor,
    grad: tl.tensor,  # None in the forward pass
    out: tl.tensor,  # the result, or the gradient of x
    GATED: tl.constexpr,
    COUNT: tl.constexpr,  # of the result's values
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < COUNT
    wide = places // WIDTH * 2 * WIDTH + places % WIDTH if GATED else places
    if grad is None:
        value = load(x + wide + WIDTH, inside) if GATED else 0.0
        tl.store(out + places, activated(load(x + wide, inside), value, GATED), mask=inside)
    else:
        store_gradients(x + wide, out + wide, load(grad + places, inside), inside, GATED, WIDTH)


def activate(x: Tensor, name: str) -> Scaled:
    return _Activation.apply(x.contiguous(), GATED[name]), None


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gated: bool) -> Tensor:
        out = x.new_empty(*x.shape[:-1], x.size(-1) // (1 + gated))
        ctx.grid = (triton.cdiv(out.numel(), BLOCK),)
        ctx.sizes = gated, out.numel(), out.size(-1), BLOCK
        activation[ctx.grid](x, None, out, *ctx.sizes)
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        activation[ctx.grid](x, grad.contiguous(), out := torch.empty_like(x), *ctx.sizes)
        return out, None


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
