"""The operations of a block other than attention, in plain PyTorch.

They are the reference for `fused/`, and what the compiler is given. Tensors are [batch, time, ...].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.kernels.weights import linear, vector

# Gives each position its predecessor's value, or zeros if it has none. Short convolutions are made
# of shifts. Training, decoding and the scoring of branches each have their own.
Shift = Callable[[Tensor], Tensor]
FP16_FACTOR = 8.0  # the most that is squared in fp16, which leaves room for the sum that follows

# Activations, and in fp16 a factor for each token, to apply after the projection.
Scaled = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class Previous:
    """The shift of training. `follows` [batch, time] is false where a document starts."""

    follows: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        shifted = F.pad(x[:, :-1], (0, 0) * (x.ndim - 2) + (1, 0))
        return shifted if self.follows is None else shifted * _broadcast(self.follows, x)


def gathered(x: Tensor, parents: Tensor) -> Tensor:
    """Shift within a tree. `parents` [batch, time] has each position's predecessor, or -1."""
    rows = torch.arange(len(x), device=x.device)[:, None]
    return x[rows, parents] * _broadcast(parents >= 0, x)


def convolve(x: Tensor, taps: Tensor, shift: Shift) -> Tensor:
    """Convolve each channel over time. The last row of `taps` weighs the present position."""
    *earlier, now = taps.unbind()
    y = now * x
    for tap in reversed(earlier):
        y = y.addcmul(tap, x := shift(x))
    return y


def _broadcast(flags: Tensor, x: Tensor) -> Tensor:
    return flags.view(*flags.shape, *[1] * (x.ndim - 2))


class NormWeights(NamedTuple):
    eps: float
    gain: Tensor | None = None
    bias: Tensor | None = None  # LayerNorm has one, and RMSNorm has none


class HeadWeights(NamedTuple):
    """The weights that act between a block's qkv projection and its attention."""

    heads: tuple[int, ...]  # of the queries, keys and values
    norms: tuple[NormWeights, NormWeights] | None  # of the queries and of the keys
    query_gain: Tensor | None  # [heads, 1]
    key_mix: Tensor | None  # [heads, head_size]: the share of the key before
    value_mix: Tensor | None  # [2]: of the block's own values, and of the table's


def normalise(x: Tensor, weights: NormWeights) -> Tensor:
    """Apply a norm in its input's precision, whatever sharding makes of its weights."""
    gain = None if weights.gain is None else vector(weights.gain, x.dtype)
    if weights.bias is None:
        return F.rms_norm(x, x.shape[-1:], gain, weights.eps)
    return F.layer_norm(x, x.shape[-1:], gain, vector(weights.bias, x.dtype), weights.eps)


def read_stream(
    x: Tensor, norm: NormWeights, taps: Tensor | None, shift: Shift, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return a branch's input, and the residual stream that its output is to be added to."""
    y = normalise(x, norm).to(dtype)
    return y if taps is None else y + convolve(y, vector(taps, dtype), shift), x


def split_heads(
    qkv: Tensor, weights: HeadWeights, rotary: Tensor | None, values: Tensor | None, shift: Shift
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, keys and values, each [batch, time, heads, head_size]."""
    q, k, v = qkv.unflatten(-1, (sum(weights.heads), -1)).split(weights.heads, dim=2)
    if weights.key_mix is not None:  # so one layer can find what followed a token before
        k = k.lerp(shift(k), vector(weights.key_mix, k.dtype))
    if weights.norms:
        q, k = normalise(q, weights.norms[0]), normalise(k, weights.norms[1])
    if weights.query_gain is not None:
        q = q * vector(weights.query_gain, q.dtype)
    if rotary is not None:
        q, k = _rotate(q, rotary), _rotate(k, rotary)
    if values is not None and weights.value_mix is not None:
        own, embedded = vector(weights.value_mix).unbind()
        v = (own * v + embedded * values.view_as(v)).to(v.dtype)
    return q, k, v


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Turn channel i of each head with channel i + head_size / 2, by its position's angle."""
    cos, sin = rotary.to(x.dtype)  # each [batch or none, time, 1, head_size / 2]
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, first * sin + second * cos), dim=-1)


def gated_convolution(parts: Tensor, taps: Tensor, shift: Shift) -> Scaled:
    """LFM2's short convolution, between two gates."""
    half = parts.dtype == torch.float16
    before, after, value = (parts.float() if half else parts).chunk(3, dim=-1)
    y = after * convolve(before * value, vector(taps, value.dtype), shift)
    if not half:
        return y, None
    scale = _fp16_scale(y, FP16_FACTOR**2)
    return (y / scale).half(), scale


def activate(x: Tensor, activation: str) -> Scaled:
    if activation == "gelu":
        return F.gelu(x, approximate="tanh"), None
    scale = _fp16_scale(x, FP16_FACTOR) if x.dtype == torch.float16 else None

    def factor(values: Tensor) -> Tensor:
        return values if scale is None else values / scale

    if activation == "relu2":
        y = F.relu(factor(x)).square()
    else:
        gate, value = x.chunk(2, dim=-1)
        y = factor(F.silu(gate)) * factor(value)
    return y, None if scale is None else scale.float().square()


def _fp16_scale(x: Tensor, limit: float) -> Tensor:
    """Return what each token's activations must be divided by to stay within the limit.

    In fp16 a product of activations soon overflows, which no loss scale can cure. So a token with
    large ones is scaled down for the projection, and up again in fp32.
    """
    largest: Tensor = torch.linalg.vector_norm(x.detach(), torch.inf, dim=-1, keepdim=True)
    return (largest / limit).clamp(min=1)


@dataclass(frozen=True)
class BlockKernels:
    """One version of each operation."""

    read_stream: Callable[..., tuple[Tensor, Tensor]] = read_stream
    split_heads: Callable[..., tuple[Tensor, Tensor, Tensor]] = split_heads
    gated_convolution: Callable[..., Scaled] = gated_convolution
    activate: Callable[[Tensor, str], Scaled] = activate
    linear: Callable[[Tensor, Tensor], Tensor] = linear
    # (stream, x, weight): `linear`, added in place into a stream that `read_stream` has returned.
    add_linear: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    # (stream, x, up, down, activation): the same for a whole MLP, within a step that trains it.
    add_mlp: Callable[[Tensor, Tensor, Tensor, Tensor, str], Tensor] | None = None


PLAIN_BLOCK = BlockKernels()
