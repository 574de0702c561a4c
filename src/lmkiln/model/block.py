"""One layer of the transformer. `config.ARCHITECTURES` says which parts each architecture uses."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.kernels.attention import Attend
from lmkiln.kernels.shifts import Shift, convolve, previous
from lmkiln.kernels.weights import vector
from lmkiln.model.architectures import TAPS
from lmkiln.model.dropout import dropout
from lmkiln.model.layers import Linear as Linear
from lmkiln.model.layers import Norm
from lmkiln.model.roles import MATRIX, MIXING, Role
from lmkiln.model.shape import Shape

FP16_FACTOR = 8.0  # the most that is squared in fp16, which leaves room for the sum that follows


def norm(shape: Shape) -> nn.Module:
    return Norm(shape)


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Turn channel i of each head with channel i + head_size / 2, by its position's angle."""
    cos, sin = rotary.to(x.dtype)  # each [batch or none, time, 1, head_size / 2]
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, first * sin + second * cos), dim=-1)


class Block(nn.Module):
    def __init__(self, shape: Shape, layer: int = 0) -> None:
        super().__init__()
        self.architecture = architecture = shape.architecture
        self.dropout = shape.dropout or 0.0
        self.heads = (shape.heads, shape.kv_heads, shape.kv_heads)
        self.convolves, sizes = shape.is_convolution(layer), shape.matrices_of(layer)

        def projection(name: str, parts: tuple[int, ...] = ()) -> Linear:
            role = Role(kind="matrix", parts=parts) if parts else MATRIX
            bias = architecture.bias or (architecture.qkv_bias and name == "qkv")
            return Linear(*sizes[name], bias=bias, rank=shape.lora_rank, role=role)

        def mixing(start: float, *size: int) -> nn.Parameter:
            return nn.Parameter(torch.full(size, start))

        self.attention_norm = norm(shape)
        if self.convolves:
            self.conv_in = projection("conv_in", (shape.width,) * 3)
            self.taps = mixing(0.0, TAPS, shape.width)
            self.conv_out = projection("conv_out")
        else:
            self.qkv = projection("qkv", shape.qkv_rows)
            self.out = projection("out")
            if architecture.qk_norm:
                self.query_norm, self.key_norm = (Norm(shape, shape.head_size) for _ in "qk")
        self.mlp_norm = norm(shape)
        self.up = projection("up")
        self.down = projection("down")
        if architecture.value_embeddings:
            self.value_mix = mixing(0.5, 2)
        if architecture.token_shift:
            self.attention_taps = mixing(0.0, TAPS, shape.width)
            self.mlp_taps = mixing(0.0, TAPS, shape.width)
        if architecture.key_shift:
            self.key_mix = mixing(1.0, shape.kv_heads, shape.head_size)
            self.key_mix.data.view(shape.kv_heads, 2, -1)[..., : shape.rotary_pairs] = 0
            self.query_gain = mixing(1.0, shape.heads, 1)
        self.weight_roles = {name: MIXING for name, _ in self.named_parameters(recurse=False)}

    def forward(self, run: "RunBlock", *arguments: Any) -> Tensor:
        """Run `compute` through `run`, which compiles or recomputes it inside FSDP2's hooks."""
        return run(self, *arguments)

    def compute(
        self,
        x: Tensor,
        rotary: Tensor,
        values: Tensor | None,
        attend: Attend,
        dtype: torch.dtype,
        shift: Shift = previous,
        dropout_keys: Tensor | None = None,  # [batch, 2], for the two branches
    ) -> Tensor:
        def drop(y: Tensor, branch: int) -> Tensor:
            return y if dropout_keys is None else dropout(y, self.dropout, dropout_keys[:, branch])

        shifts = self.architecture.token_shift
        y = self.attention_norm(x).to(dtype)
        if shifts:
            y = y + convolve(y, vector(self.attention_taps, dtype), shift)
        if self.convolves:
            x = x + drop(self._convolution(y, shift), 0)
        else:
            x = x + drop(self._attention(y, rotary, values, attend, shift), 0)
        y = self.mlp_norm(x).to(dtype)
        if shifts:
            y = y + convolve(y, vector(self.mlp_taps, dtype), shift)
        return x + drop(self._mlp(y), 1)

    def _attention(
        self, x: Tensor, rotary: Tensor, values: Tensor | None, attend: Attend, shift: Shift
    ) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (sum(self.heads), -1))
        q, k, v = qkv.split(self.heads, dim=2)  # each [batch, time, heads, head_size]
        if self.architecture.key_shift:  # so one layer can find what followed a token before
            k = k.lerp(shift(k), vector(self.key_mix, k.dtype))
        if self.architecture.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if self.architecture.key_shift:
            q = q * vector(self.query_gain, q.dtype)
        if self.architecture.rotation:
            q, k = _rotate(q, rotary), _rotate(k, rotary)
        if values is not None:
            own, embedded = vector(self.value_mix).unbind()
            v = (own * v + embedded * values.view_as(v)).to(v.dtype)
        y = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        out: Tensor = self.out(y.transpose(1, 2).flatten(2))
        return out

    def _convolution(self, x: Tensor, shift: Shift) -> Tensor:
        """LFM2's short convolution, between two gates."""
        parts, half = self.conv_in(x), x.dtype == torch.float16
        before, after, value = (parts.float() if half else parts).chunk(3, dim=-1)
        y = after * convolve(before * value, vector(self.taps, value.dtype), shift)
        if not half:
            out: Tensor = self.conv_out(y)
            return out
        scale = _fp16_scale(y, FP16_FACTOR**2)
        scaled: Tensor = self.conv_out((y / scale).half())
        return scaled * scale

    def _mlp(self, x: Tensor) -> Tensor:
        x, scale = self.up(x), None
        if x.dtype == torch.float16 and self.architecture.activation != "gelu":
            scale = _fp16_scale(x, FP16_FACTOR)

        def factor(activation: Tensor) -> Tensor:
            return activation if scale is None else activation / scale

        match self.architecture.activation:
            case "gelu":
                x = F.gelu(x, approximate="tanh")
            case "relu2":
                x = F.relu(factor(x)).square()
            case "swiglu":
                gate, value = x.chunk(2, dim=-1)
                x = factor(F.silu(gate)) * factor(value)
        out: Tensor = self.down(x)
        return out if scale is None else out * scale.float().square()


def _fp16_scale(x: Tensor, limit: float) -> Tensor:
    """Return what each token's activations must be divided by to stay within the limit.

    In fp16 a product of activations soon overflows, which no loss scale can cure. So a token with
    large ones is scaled down for the projection, and up again in fp32.
    """
    largest: Tensor = torch.linalg.vector_norm(x.detach(), torch.inf, dim=-1, keepdim=True)
    return (largest / limit).clamp(min=1)


RunBlock = Callable[..., Tensor]  # takes the arguments of `Block.compute`
