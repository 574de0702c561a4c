"""The one transformer. `config.ARCHITECTURES` says which parts each architecture uses.

Weights and the residual stream are always fp32. `Execution.dtype` is the precision of the matmuls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.kernels.attention import Attend, inference_attention
from lmkiln.kernels.loss import RowKernel, capped_logits, chunked_loss, torch_rows
from lmkiln.model.config import Shape

ROTARY_BASE = 10_000.0
INIT_STD = 0.02


class Linear(nn.Module):
    """A projection that runs in its input's precision."""

    def __init__(self, outputs: int, inputs: int, *, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.linear(x, self.weight.to(x.dtype), bias)


def _norm(shape: Shape) -> nn.Module:
    kind, eps = shape.architecture.norm, shape.architecture.norm_eps
    if kind == "layer":
        return nn.LayerNorm(shape.width, eps)
    return nn.RMSNorm(shape.width, eps, elementwise_affine=kind == "rms")


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Turn channel i of each head with channel i + head_size / 2, by its position's angle."""
    cos, sin = rotary.to(x.dtype)  # each [time, 1, head_size / 2]
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, first * sin + second * cos), dim=-1)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.architecture = shape.architecture
        self.heads = (shape.heads, shape.kv_heads, shape.kv_heads)
        matrices, bias = shape.block_matrices, shape.architecture.bias
        self.attention_norm = _norm(shape)
        self.qkv = Linear(*matrices["qkv"], bias=bias)
        self.out = Linear(*matrices["out"], bias=bias)
        self.mlp_norm = _norm(shape)
        self.up = Linear(*matrices["up"], bias=bias)
        self.down = Linear(*matrices["down"], bias=bias)

    def forward(self, x: Tensor, rotary: Tensor, attend: Attend, execution: "Execution") -> Tensor:
        """Sharding hooks in around this; compilation and recomputation, around `compute`."""
        return execution.run_block(self, x, rotary, attend, execution.dtype)

    def compute(self, x: Tensor, rotary: Tensor, attend: Attend, dtype: torch.dtype) -> Tensor:
        x = x + self._attention(self.attention_norm(x).to(dtype), rotary, attend)
        return x + self._mlp(self.mlp_norm(x).to(dtype))

    def _attention(self, x: Tensor, rotary: Tensor, attend: Attend) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (sum(self.heads), -1))
        q, k, v = qkv.split(self.heads, dim=2)  # each [batch, time, heads, head_size]
        if self.architecture.rotation:
            q, k = _rotate(q, rotary), _rotate(k, rotary)
        if self.architecture.qk_norm:
            q = F.rms_norm(q, (q.size(-1),), eps=self.architecture.norm_eps)
            k = F.rms_norm(k, (k.size(-1),), eps=self.architecture.norm_eps)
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


RunBlock = Callable[[Block, Tensor, Tensor, Attend, torch.dtype], Tensor]


@dataclass(frozen=True)
class Execution:
    """How the model is computed. No choice here changes anything but rounding."""

    dtype: torch.dtype = torch.float32
    attend: Attend = inference_attention
    loss_rows: RowKernel = torch_rows
    run_block: RunBlock = Block.compute


PLAIN = Execution()


class Transformer(nn.Module):
    rotary: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        architecture = shape.architecture

        def table(rows: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(rows, shape.width))

        self.embedding = table(shape.padded_vocab)
        self.positions = None if architecture.rotation else table(shape.context)
        self.embedding_norm = _norm(shape) if architecture.embedding_norm else nn.Identity()
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.final_norm = _norm(shape)
        self.head = None if architecture.tied_head else table(shape.padded_vocab)

        frequencies = ROTARY_BASE ** (-torch.arange(0, shape.head_size, 2) / shape.head_size)
        angles = architecture.rotation * torch.arange(shape.context)[:, None, None] * frequencies
        self.register_buffer("rotary", torch.stack((angles.cos(), angles.sin())), persistent=False)

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """Draw the starting weights, on the CPU so that they are the same for every device."""
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            if weight.ndim == 2 and (std := self._init_std(name)):
                weight.copy_(std * torch.randn(weight.shape, generator=generator))

    def _init_std(self, name: str) -> float:
        into_residual = name.endswith(("out.weight", "down.weight"))
        if not self.shape.architecture.zero_init:
            return INIT_STD / float((2 * self.shape.layers) ** 0.5) if into_residual else INIT_STD
        if into_residual or name == "head":
            return 0.0
        return INIT_STD if name == "embedding" else float(self.shape.width**-0.5)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def head_weight(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def forward(
        self,
        tokens: Tensor,
        execution: Execution = PLAIN,
        *,
        start: int = 0,
        caches: Sequence[Attend] | None = None,
    ) -> Tensor:
        """Hidden states [batch, time, width] of tokens [batch, time] at positions from `start`.

        When decoding, `caches` gives each layer an attention that remembers earlier positions.
        """
        span = slice(start, start + tokens.size(1))
        x = self.embedding_norm(F.embedding(tokens, self.embedding))
        if self.positions is not None:
            x = x + self.positions[span]
        for layer, block in enumerate(self.blocks):
            attend = caches[layer] if caches else execution.attend
            x = block(x, self.rotary[:, span], attend, execution)
        hidden: Tensor = self.final_norm(x).to(execution.dtype)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        softcap = self.shape.architecture.softcap
        return capped_logits(hidden, self.head_weight, self.shape.vocab_size, softcap)

    def loss(self, inputs: Tensor, targets: Tensor, execution: Execution = PLAIN) -> Tensor:
        """The sum, not the mean, so that parts of a batch add up however it is split."""
        return chunked_loss(
            self.forward(inputs, execution).flatten(0, 1),
            self.head_weight,
            targets.flatten(),
            self.shape.vocab_size,
            self.shape.architecture.softcap,
            execution.loss_rows,
        )
