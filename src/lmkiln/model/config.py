"""The architectures as a table, and the shape that a recipe and a tokenizer give one."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator

from lmkiln.config import Auto, Config, Count

Arch = Literal["modern", "gpt2", "llama"]


@dataclass(frozen=True)
class Architecture:
    norm: Literal["layer", "rms", "weightless"]
    norm_eps: float
    activation: Literal["gelu", "swiglu", "relu2"]
    rotation: Literal[-1, 0, 1]  # the sign of the rotary angle; 0 learns positions instead
    bias: bool = False
    tied_head: bool = False
    embedding_norm: bool = False
    qk_norm: bool = False
    softcap: float = 0.0
    zero_init: bool = False  # of the head, and of the projections into the residual stream


ARCHITECTURES: dict[Arch, Architecture] = {
    "gpt2": Architecture("layer", 1e-5, "gelu", rotation=0, bias=True, tied_head=True),
    "llama": Architecture("rms", 1e-5, "swiglu", rotation=1),
    "modern": Architecture(
        "weightless",
        1e-6,
        "relu2",
        rotation=-1,
        embedding_norm=True,
        qk_norm=True,
        softcap=15.0,
        zero_init=True,
    ),
}


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Shape(Config):
    """Everything that is needed to build a model. It is stored beside the weights."""

    arch: Arch
    layers: int
    heads: int
    kv_heads: int
    width: int
    mlp_width: int
    context: int
    vocab_size: int

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.arch]

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def padded_vocab(self) -> int:
        """Matmuls are fastest on multiples of 64. The padding is never scored or stored."""
        return _round_up(self.vocab_size, 64)

    @property
    def block_matrices(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of each of a block's projections."""
        gated = self.architecture.activation == "swiglu"
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_size, self.width),
            "out": (self.width, self.width),
            "up": (self.mlp_width * (2 if gated else 1), self.width),
            "down": (self.width, self.mlp_width),
        }

    @property
    def block_parameters(self) -> int:
        return self.layers * sum(rows * columns for rows, columns in self.block_matrices.values())

    @property
    def parameters(self) -> int:
        """Weights in matrices. Norms and biases, about a thousandth more, are left out."""
        tables = self.vocab_size * (1 if self.architecture.tied_head else 2)
        positions = 0 if self.architecture.rotation else self.context
        return self.block_parameters + (tables + positions) * self.width

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, with attention counted over the whole context as is customary."""
        matmuls = self.block_parameters + self.vocab_size * self.width
        return 6 * matmuls + 12 * self.layers * self.context * self.width


class ModelConfig(Config):
    arch: Arch = "modern"
    init: Literal["scratch"] = "scratch"
    layers: Count = 4
    heads: Count = 2
    kv_heads: Auto | Count = "auto"
    width: Count = 128
    context: Count = 256

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        pairs = 2 if ARCHITECTURES[self.arch].rotation else 1  # channels rotate in pairs
        if self.width % (self.heads * pairs):
            unit = self.heads * pairs
            raise ValueError(
                f"model.width ({self.width}) must split into model.heads ({self.heads}) heads of "
                f"{'an even' if pairs == 2 else 'a whole'} size. "
                f"The nearest width that does is {max(1, round(self.width / unit)) * unit}."
            )
        if self.kv_heads == "auto" or self.kv_heads == self.heads:
            return self
        if self.arch == "gpt2":
            raise ValueError("model.arch gpt2 has no grouped heads. Set model.kv_heads to auto.")
        if self.heads % self.kv_heads:
            divisors = [str(n) for n in range(1, self.heads + 1) if self.heads % n == 0]
            raise ValueError(
                f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads}). "
                f"Choose from {', '.join(divisors)}."
            )
        return self

    def resolved(self) -> Self:
        return self.model_copy(update={"kv_heads": self._kv_heads()})

    def shape(self, vocab_size: int) -> Shape:
        # A gated MLP has three matrices, not two: 8/3 keeps the parameter count.
        gated = ARCHITECTURES[self.arch].activation == "swiglu"
        return Shape(
            arch=self.arch,
            layers=self.layers,
            heads=self.heads,
            kv_heads=self._kv_heads(),
            width=self.width,
            mlp_width=_round_up(8 * self.width // 3, 64) if gated else 4 * self.width,
            context=self.context,
            vocab_size=vocab_size,
        )

    def _kv_heads(self) -> int:
        return self.heads if self.kv_heads == "auto" else self.kv_heads
