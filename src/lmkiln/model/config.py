"""The architectures as a table, and the shape that a recipe and a tokenizer give one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_serializer, model_validator

from lmkiln.config import Auto, Config, Count, PluginName, Source, is_plugin
from lmkiln.files import read_versioned
from lmkiln.plugins.plugin import Plugin

VERSION = 3  # of a model's folder. Each model is written as the oldest version that can hold it
SHAPE_KEYS = ("arch", "layers", "heads", "kv_heads", "width")  # that `model.init` decides
OPTIONAL_KEYS = ("mlp_width", "head_size", "tied_head")  # likewise, but they may be `auto`
Arch = Literal["lfm2", "speedrun2", "modern", "gpt2", "llama", "speedrun", "qwen2", "qwen3"]
TAPS = 3  # of every convolution
BIGRAM_ROWS = 4  # for each token of the vocabulary


@dataclass(frozen=True)
class Architecture:
    norm: Literal["layer", "rms", "weightless"]
    norm_eps: float
    activation: Literal["gelu", "swiglu", "relu2"]
    rotation: Literal[-1, 0, 1]  # the sign of the rotary angle; 0 learns positions instead
    bias: bool = False
    qkv_bias: bool = False  # where no other projection has one
    tied_head: bool = False
    embedding_norm: bool = False
    qk_norm: bool = False
    softcap: float = 0.0
    zero_init: bool = False  # of the head, and of the projections into the residual stream
    rotary_base: float = 10_000.0
    fitted_rotary: bool = False  # a new model's base is its context, so that every channel turns
    value_embeddings: bool = False  # tables of their own add to every layer's values
    skips: bool = False  # from the embedding to every layer, and U-net-wise from early to late
    documents: bool = False  # attention stops at the start of a document
    windows: bool = False  # three layers in four see half the context; all start with less
    convolutions: bool = False  # every second layer has a gated convolution in place of attention
    token_shift: bool = False  # attention and the MLP read a short convolution of their input
    key_shift: bool = False  # half of each head has no position, and there a key is the one before
    keys_as_queries: bool = False  # they start as equal matrices, so a token attends to its like
    bigrams: bool = False  # a table of hashed token pairs adds to every layer's input

    @property
    def shifts(self) -> bool:
        return self.convolutions or self.token_shift or self.key_shift or self.bigrams


_MODERN = Architecture(
    "weightless",
    1e-6,
    "relu2",
    rotation=-1,
    embedding_norm=True,
    qk_norm=True,
    softcap=15.0,
    zero_init=True,
    fitted_rotary=True,
)
_SPEEDRUN = replace(_MODERN, value_embeddings=True, skips=True, documents=True, windows=True)
ARCHITECTURES: dict[str, Architecture] = {
    "gpt2": Architecture("layer", 1e-5, "gelu", rotation=0, bias=True, tied_head=True),
    "llama": Architecture("rms", 1e-5, "swiglu", rotation=1),
    "qwen2": Architecture("rms", 1e-6, "swiglu", rotation=1, qkv_bias=True),
    "qwen3": Architecture("rms", 1e-6, "swiglu", rotation=1, qk_norm=True),
    "modern": _MODERN,
    "lfm2": replace(
        _MODERN, norm="rms", activation="swiglu", rotation=1, softcap=0.0, convolutions=True
    ),
    "speedrun": _SPEEDRUN,
    "speedrun2": replace(
        _SPEEDRUN, token_shift=True, key_shift=True, keys_as_queries=True, bigrams=True
    ),
}


# What formulas assume of a user's own model.
_CUSTOM = Architecture("weightless", 1e-6, "relu2", rotation=1)


def architecture_of(arch: str) -> Architecture:
    return ARCHITECTURES.get(arch, _CUSTOM)


def window_scale(step: int, steps: int) -> float:
    """Return the share of their full size that sliding windows have, at a step counted from 1."""
    return min(1.0, 0.25 + 1.5 * step / steps)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Counts(Config):
    """What was found of a user's own model by building it."""

    parameters: int
    trained_parameters: int
    matrix_parameters: int
    flops_per_token: int
    chunked_loss: bool  # whether it has the hooks for that


class RotaryScaling(Config):
    """Llama 3's way to a longer context, under transformers' names for its settings."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def slowdown(self, frequency: float) -> float:
        """Return what divides a frequency: 1 if it is high, `factor` if it is low, or between."""
        turns = self.original_max_position_embeddings * frequency / math.tau
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        kept = min(1, max(0, kept))
        return 1 / (kept + (1 - kept) / self.factor)


class Shape(Config):
    """Everything that is needed to build a model. It is stored beside the weights."""

    arch: Arch | PluginName
    layers: int
    heads: int
    kv_heads: int
    width: int
    mlp_width: int
    context: int
    vocab_size: int
    end_of_text: int | None = None  # if attention stops at documents, or may in a user's model
    lora_rank: int = 0  # while fine-tuning; a stored model has its adapters merged
    dropout: float | None = None  # while training; a stored model has none
    packed: bool | None = None  # while it is tuned on rows of several conversations
    tuned_tables: bool | None = None  # beside adapters, while it learns new tokens
    # Where a model departs from its architecture.
    norm_eps: float | None = None
    rotary_base: float | None = None
    rotary_scaling: RotaryScaling | None = None
    softcap: float | None = None
    tied_head: bool | None = None
    head_dim: int | None = None  # if it is not width / heads
    embedding_norm: bool | None = None
    convolution_layers: list[int] | None = None
    bigram_tokens: int | None = None  # the vocabulary that sized its table, if that has grown
    # Of a user's own model. Its source is stored beside the shape, never in it.
    counts: Counts | None = None
    plugin: Plugin | None = Field(None, exclude=True, repr=False)

    @model_serializer(mode="wrap")
    def _without_unused_fields(self, dump: Callable[["Shape"], dict[str, Any]]) -> dict[str, Any]:
        """Leave out later fields that are unset, so that workload.json keeps its hash."""
        later: tuple[str, ...] = (
            "head_dim",
            "counts",
            "embedding_norm",
            "convolution_layers",
            "dropout",
        )
        later += ("packed", "tuned_tables", "rotary_scaling", "bigram_tokens")
        return {key: x for key, x in dump(self).items() if x is not None or key not in later}

    @property
    def is_custom(self) -> bool:
        return is_plugin(self.arch)

    @property
    def architecture(self) -> Architecture:
        keys = ("norm_eps", "rotary_base", "softcap", "tied_head", "embedding_norm")
        own = {key: getattr(self, key) for key in keys if getattr(self, key) is not None}
        return replace(architecture_of(self.arch), **own)

    @property
    def has_boundaries(self) -> bool:
        """Whether attention stops within a row, at a document or a conversation."""
        return self.architecture.documents or bool(self.packed)

    @property
    def value_tables(self) -> int:
        """The number of value embedding tables, which the layers take in turn."""
        return -(-self.layers // 4) if self.architecture.value_embeddings else 0

    @property
    def bigram_rows(self) -> int:
        return BIGRAM_ROWS * (self.bigram_tokens or self.vocab_size) * self.architecture.bigrams

    def is_convolution(self, layer: int) -> bool:
        """Return whether the layer convolves in place of attending. The last one attends."""
        if self.convolution_layers is not None:
            return layer in self.convolution_layers
        return self.architecture.convolutions and (self.layers - layer) % 2 == 0

    @property
    def attention_layers(self) -> int:
        return sum(not self.is_convolution(layer) for layer in range(self.layers))

    def windows(self, scale: float = 1.0) -> list[int | None]:
        """Return how far back each layer sees, with the windows at `scale` of their full size."""
        if not self.architecture.windows:
            return [None] * self.layers
        long = max(2, round(scale * self.context))
        return [long // 2 if (self.layers - 1 - n) % 4 else long for n in range(self.layers)]

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def padded_vocab(self) -> int:
        """The vocabulary rounded up to 64 for fast matmuls. Padding is never scored or stored."""
        return _round_up(self.vocab_size, 64)

    @property
    def rotary_pairs(self) -> int:
        """The number of pairs of channels in a head that turn with the position."""
        return self.head_size // (4 if self.architecture.key_shift else 2)

    @property
    def rotary_slowdown(self) -> list[float]:
        """What each of those pairs' frequencies is divided by."""
        pairs, base, scaling = self.rotary_pairs, self.architecture.rotary_base, self.rotary_scaling
        return [scaling.slowdown(base ** (-n / pairs)) if scaling else 1.0 for n in range(pairs)]

    @property
    def qkv_rows(self) -> tuple[int, int, int]:
        keys = self.kv_heads * self.head_size
        return self.heads * self.head_size, keys, keys

    @property
    def block_matrices(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each projection of a block that attends."""
        gated = self.architecture.activation == "swiglu"
        return {
            "qkv": (sum(self.qkv_rows), self.width),
            "out": (self.width, self.qkv_rows[0]),
            "up": (self.mlp_width * (2 if gated else 1), self.width),
            "down": (self.width, self.mlp_width),
        }

    def matrices_of(self, layer: int) -> dict[str, tuple[int, int]]:
        if not self.is_convolution(layer):
            return self.block_matrices
        mixing = {"conv_in": (3 * self.width, self.width), "conv_out": (self.width, self.width)}
        return mixing | {name: self.block_matrices[name] for name in ("up", "down")}

    def _all_matrices(self) -> list[tuple[int, int]]:
        return [size for layer in range(self.layers) for size in self.matrices_of(layer).values()]

    @property
    def block_parameters(self) -> int:
        if self.counts:
            return self.counts.matrix_parameters
        return sum(rows * columns for rows, columns in self._all_matrices())

    @property
    def parameters(self) -> int:
        """The number of weights in matrices, without norms and biases: a thousandth more."""
        if self.counts:
            return self.counts.parameters
        tables = self.vocab_size * (1 if self.architecture.tied_head else 2)
        positions = 0 if self.architecture.rotation else self.context
        values = self.value_tables * self.vocab_size * self.kv_heads * self.head_size
        return self.block_parameters + (tables + positions + self.bigram_rows) * self.width + values

    @property
    def trained_parameters(self) -> int:
        if self.counts:
            return self.counts.trained_parameters
        adapters = self.lora_rank * sum(map(sum, self._all_matrices()))
        tables = (self.parameters - self.block_parameters) * bool(self.tuned_tables)
        return adapters + tables if adapters else self.parameters

    @property
    def flops_per_token(self) -> int:
        """FLOPs forward and backward, with attention over the whole context, as is customary."""
        if self.counts:
            return self.counts.flops_per_token
        matmuls = self.block_parameters + self.vocab_size * self.width
        passes = 2 if self.lora_rank else 3  # a frozen matrix needs no gradient of its own
        return 2 * passes * matmuls + self.attention_flops

    @property
    def attention_flops(self) -> int:
        return 12 * self.attention_layers * self.context * self.qkv_rows[0]


def model_keys(shape: Shape) -> dict[str, Any]:
    """Return a shape as the keys of `model` in params.yaml, with a value for every `auto`."""
    keys = (*SHAPE_KEYS, "context", "mlp_width", "head_size")
    return {key: getattr(shape, key) for key in keys} | {"tied_head": shape.architecture.tied_head}


def read_shape(folder: Path) -> Shape:
    return Shape(**read_versioned(folder / "config.json", VERSION)["shape"])


def trained_tokens(folder: Path, planned: int) -> int:
    """Return the tokens that a model has seen, given those that its recipe names."""
    return int(read_versioned(folder / "config.json", VERSION).get("trained_tokens", planned))


def base_shape(folder: Path) -> Shape | None:
    """Return the starting model's shape, or None for a run from scratch."""
    return read_shape(folder) if (folder / "config.json").exists() else None


class ModelConfig(Config):
    arch: Arch | PluginName = "modern"
    init: Source = "scratch"
    lora_rank: Annotated[int, Field(ge=0)] = 0
    layers: Count = 4
    heads: Count = 2
    kv_heads: Auto | Count = "auto"
    width: Count = 128
    mlp_width: Auto | Count = "auto"
    head_size: Auto | Count = "auto"
    tied_head: Auto | bool = "auto"
    context: Annotated[Count, Field(le=2**20)] = 256
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if is_plugin(self.arch):  # it reads the keys in its own way
            return self
        pairs = 2 if ARCHITECTURES[self.arch].rotation else 1  # channels rotate in pairs
        if self.head_size != "auto" and self.head_size % pairs:
            raise ValueError(f"model.head_size must be even, as {self.arch} has rotary positions.")
        if self.head_size == "auto" and self.width % (self.heads * pairs):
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

    @model_validator(mode="after")
    def _adapters_fit(self) -> Self:
        if self.lora_rank and self.init == "scratch":
            raise ValueError("model.lora_rank adapts a trained model. Name one in model.init.")
        if self.lora_rank and is_plugin(self.arch):
            raise ValueError("model.lora_rank adapts only the built-in architectures. Set it to 0.")
        if self.lora_rank > self.width:
            raise ValueError(f"model.lora_rank must be at most model.width ({self.width}).")
        return self

    @model_validator(mode="after")
    def _dropout_applies(self) -> Self:
        if self.dropout and is_plugin(self.arch):
            raise ValueError(
                "model.dropout reaches only the built-in architectures. Set it to 0, and put "
                "nn.Dropout in your own model."
            )
        return self

    def resolved(self) -> Self:
        """Return it as recipes hold it. A key that the first release lacked prefers `auto`."""
        usual = self._automatic().items()
        same = {key: "auto" for key, value in usual if getattr(self, key) == value}
        return self.model_copy(update={"kv_heads": self._kv_heads(), **same})

    def _automatic(self) -> dict[str, Any]:
        architecture = architecture_of(self.arch)
        # A gated MLP has three matrices, not two: 8/3 keeps the parameter count.
        gated = architecture.activation == "swiglu"
        return {
            "mlp_width": _round_up(8 * self.width // 3, 64) if gated else 4 * self.width,
            "head_size": self.width // self.heads,
            "tied_head": architecture.tied_head,
        }

    def shape(
        self,
        vocab_size: int,
        end_of_text: int | None = None,
        base: Shape | None = None,
        plugins: Mapping[str, Plugin] | None = None,
    ) -> Shape:
        """Resolve the config to a shape.

        `base` is the shape of `init`. End-of-text is the last id unless another is given.
        """
        if base and not base.is_custom:
            own = {"context": self.context, "lora_rank": self.lora_rank}
            return base.model_copy(update=own | {"dropout": self.dropout or None})
        end_of_text = vocab_size - 1 if end_of_text is None else end_of_text
        architecture, automatic = architecture_of(self.arch), self._automatic()
        given = {key: x for key in automatic if (x := getattr(self.resolved(), key)) != "auto"}
        return Shape(
            arch=self.arch,
            layers=self.layers,
            heads=self.heads,
            kv_heads=self._kv_heads(),
            width=self.width,
            mlp_width=(automatic | given)["mlp_width"],
            context=self.context,
            vocab_size=vocab_size,
            end_of_text=end_of_text if architecture.documents or is_plugin(self.arch) else None,
            dropout=self.dropout or None,
            rotary_base=self.context if architecture.fitted_rotary else None,
            tied_head=given.get("tied_head"),
            head_dim=given.get("head_size"),
            # Exports fold this norm into the table, which would change a tied head.
            embedding_norm=False if self.arch == "lfm2" and given.get("tied_head") else None,
            plugin=(plugins or {}).get(self.arch),
        )

    def _kv_heads(self) -> int:
        return self.heads if self.kv_heads == "auto" else self.kv_heads
