"""A model's shape: what builds it, what it counts, and how its folder records it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field, model_serializer

from lmkiln.config import Config, PluginName, is_plugin
from lmkiln.files import read_versioned
from lmkiln.model.architectures import (
    BIGRAM_ROWS,
    Arch,
    Architecture,
    architecture_of,
)
from lmkiln.plugins.plugin import Plugin

VERSION = 3  # of a model's folder. Each model is written as the oldest version that can hold it


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


_departing: Callable[..., Architecture] = cache(replace)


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
        later = {"head_dim", "counts", "embedding_norm", "convolution_layers", "dropout"}
        later |= {"packed", "tuned_tables", "rotary_scaling", "bigram_tokens"}
        return {key: x for key, x in dump(self).items() if x is not None or key not in later}

    @property
    def is_custom(self) -> bool:
        return is_plugin(self.arch)

    @property
    def architecture(self) -> Architecture:
        keys = ("norm_eps", "rotary_base", "softcap", "tied_head", "embedding_norm")
        own = {key: getattr(self, key) for key in keys if getattr(self, key) is not None}
        return _departing(architecture_of(self.arch), **own)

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
        return round_up(self.vocab_size, 64)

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


def read_shape(folder: Path) -> Shape:
    return Shape(**read_versioned(folder / "config.json", VERSION)["shape"])


def trained_tokens(folder: Path, planned: int) -> int:
    """Return the tokens that a model has seen, given those that its recipe names."""
    return int(read_versioned(folder / "config.json", VERSION).get("trained_tokens", planned))


def base_shape(folder: Path) -> Shape | None:
    """Return the starting model's shape, or None for a run from scratch."""
    return read_shape(folder) if (folder / "config.json").exists() else None
