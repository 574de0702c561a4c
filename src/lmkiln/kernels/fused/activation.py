"""`block.activate`, for SwiGLU and squared ReLU. The backward pass computes the gate again."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmkiln.kernels.block import Scaled
from lmkiln.kernels.fused.tiles import load

BLOCK = 1024
GATED = {"swiglu": True, "relu2": False}  # a gated row has its gates, and then its values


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
