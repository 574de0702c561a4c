"""One layer of the transformer. `config.ARCHITECTURES` says which parts each architecture uses."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.kernels.attention import Attend
from lmkiln.model.config import Shape

LORA_SCALE = 2.0  # the customary alpha / rank


class Linear(nn.Module):
    """A projection that runs in its input's precision, with a low-rank adapter if it has a rank."""

    def __init__(self, outputs: int, inputs: int, *, bias: bool, rank: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.rank = rank
        if rank:
            self.lora_in = nn.Parameter(torch.zeros(rank, inputs))
            self.lora_out = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        y = F.linear(x, self.weight.to(x.dtype), bias)
        if self.rank:
            low = LORA_SCALE * F.linear(x, self.lora_in.to(x.dtype))
            y = y + F.linear(low, self.lora_out.to(x.dtype))
        return y


def norm(shape: Shape) -> nn.Module:
    kind, eps = shape.architecture.norm, shape.architecture.norm_eps
    if kind == "layer":
        return nn.LayerNorm(shape.width, eps)
    return nn.RMSNorm(shape.width, eps, elementwise_affine=kind == "rms")


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Turn channel i of each head with channel i + head_size / 2, by its position's angle."""
    cos, sin = rotary.to(x.dtype)  # each [batch or none, time, 1, head_size / 2]
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, first * sin + second * cos), dim=-1)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.architecture = shape.architecture
        self.heads = (shape.heads, shape.kv_heads, shape.kv_heads)

        def projection(name: str) -> Linear:
            bias = self.architecture.bias
            return Linear(*shape.block_matrices[name], bias=bias, rank=shape.lora_rank)

        self.attention_norm = norm(shape)
        self.qkv = projection("qkv")
        self.out = projection("out")
        self.mlp_norm = norm(shape)
        self.up = projection("up")
        self.down = projection("down")
        if self.architecture.value_embeddings:
            self.value_mix = nn.Parameter(torch.full((2,), 0.5))

    def forward(self, run: "RunBlock", *arguments: Any) -> Tensor:
        """Sharding hooks in around this; compilation and recomputation, around `compute`."""
        return run(self, *arguments)

    def compute(
        self, x: Tensor, rotary: Tensor, values: Tensor | None, attend: Attend, dtype: torch.dtype
    ) -> Tensor:
        x = x + self._attention(self.attention_norm(x).to(dtype), rotary, values, attend)
        return x + self._mlp(self.mlp_norm(x).to(dtype))

    def _attention(
        self, x: Tensor, rotary: Tensor, values: Tensor | None, attend: Attend
    ) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (sum(self.heads), -1))
        q, k, v = qkv.split(self.heads, dim=2)  # each [batch, time, heads, head_size]
        if self.architecture.rotation:
            q, k = _rotate(q, rotary), _rotate(k, rotary)
        if self.architecture.qk_norm:
            q = F.rms_norm(q, (q.size(-1),), eps=self.architecture.norm_eps)
            k = F.rms_norm(k, (k.size(-1),), eps=self.architecture.norm_eps)
        if values is not None:
            v = (self.value_mix[0] * v + self.value_mix[1] * values.view_as(v)).to(v.dtype)
        y = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        out: Tensor = self.out(y.transpose(1, 2).flatten(2))
        return out

    def _mlp(self, x: Tensor) -> Tensor:
        x = self.up(x)
        match self.architecture.activation:
            case "gelu":
                x = F.gelu(x, approximate="tanh")
            case "relu2":
                x = F.relu(x).square()
            case "swiglu":
                gate, value = x.chunk(2, dim=-1)
                x = F.silu(gate) * value
        out: Tensor = self.down(x)
        return out


RunBlock = Callable[[Block, Tensor, Tensor, Tensor | None, Attend, torch.dtype], Tensor]
