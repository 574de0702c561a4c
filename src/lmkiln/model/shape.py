"""A model's sizes and features, its totals of weights and FLOPs, and reading its config.json."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_serializer

from lmkiln.config import TUNING_STAGES, Config, PluginName, is_plugin
from lmkiln.files import read_versioned
from lmkiln.model.architectures import (
    ARCHITECTURES,
    BIGRAM_ROWS,
    NGRAMS,
    Arch,
    Architecture,
    architecture_of,
)
from lmkiln.model.costs import Attention, BlockParts, GatedConvolution, InputTables, Mlp, OutputHead
from lmkiln.plugins.plugin import Plugin

VERSION = 4  # of a model's folder. Versions 2 to 4 only added architectures and fields


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


_with_changes: Callable[..., Architecture] = cache(replace)


class Counts(Config):
    """The sizes of a user's own model, found by building it."""

    parameters: int
    trained_parameters: int
    matrix_parameters: int
    flops_per_token: int
    chunked_loss: bool  # whether it has the hooks for that


class Pretrained(Config):
    """A model that runs on transformers' code. The last three are found when it is first opened."""

    config: str  # transformers', as JSON
    tables: list[str] = []  # the weights with a row for each token, the head's first
    has_plain_head: bool = True  # its logits are its hidden states times a matrix, maybe capped
    packs: bool = False  # it keeps apart the conversations in one row


class Traits(NamedTuple):
    """What a model supports. Code outside this package reads these, never the architecture."""

    takes_masks: bool  # it is given its attention kernel, masks and positions
    packs: bool  # a row can hold several conversations
    chunks_loss: bool  # its head can run a chunk at a time, in any of the loss's kernels
    fuses_blocks: bool  # Triton's block kernels can compute it
    casts_weights: bool  # it accepts weights in half precision. Otherwise it runs under autocast
    has_zero_gradients: bool  # some may be zero but for rounding, as a key bias's is


class RotaryScaling(Config):
    """Llama 3's scaling for a longer context, under transformers' names for its settings."""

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

    arch: Arch | Literal["transformers"] | PluginName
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
    copy_start: bool = Field(default=False, exclude=True)  # of its starting weights alone
    packed: bool | None = None  # while it is tuned on rows of several conversations
    ragged: bool | None = None  # while its steps are of whole records, and so vary in size
    paired: bool | None = None  # while each two rows must be in one micro-batch
    tuned_tables: bool | None = None  # whether tables train beside adapters, to learn new tokens
    # Values that override the architecture's.
    norm_eps: float | None = None
    rotary_base: float | None = None
    rotary_scaling: RotaryScaling | None = None
    softcap: float | None = None
    tied_head: bool | None = None
    head_dim: int | None = None  # if it is not width / heads
    embedding_norm: bool | None = None
    convolution_layers: list[int] | None = None
    bigram_tokens: int | None = None  # the vocabulary before tokens were added, which sizes bigrams
    ngram_rows: int | None = None
    window: int | None = None  # how far back every layer sees, as Mistral's do
    pretrained: Pretrained | None = None
    # Of a user's own model. Its source is stored beside the shape, never in it.
    counts: Counts | None = None
    plugin: Plugin | None = Field(default=None, exclude=True, repr=False)

    @model_serializer(mode="wrap")
    def _without_unused_fields(self, dump: Callable[["Shape"], dict[str, Any]]) -> dict[str, Any]:
        """Leave out later fields that are unset, so that workload.json keeps its hash."""
        later = {"head_dim", "counts", "embedding_norm", "convolution_layers", "dropout"}
        later |= {"packed", "tuned_tables", "rotary_scaling", "bigram_tokens", "ngram_rows"}
        later |= {"ragged", "paired", "window", "pretrained"}
        return {key: x for key, x in dump(self).items() if x is not None or key not in later}

    @property
    def is_custom(self) -> bool:
        return is_plugin(self.arch)

    @property
    def is_built_in(self) -> bool:
        return self.arch in ARCHITECTURES

    @property
    def family(self) -> str:
        """Its `arch`, or transformers' name for it."""
        return json.loads(self.pretrained.config)["model_type"] if self.pretrained else self.arch

    @property
    def is_counted(self) -> bool:
        """Whether its sizes are known. Those of any other model are found by building it."""
        return self.counts is not None or self.is_built_in

    @property
    def traits(self) -> Traits:
        is_built_in = self.is_built_in
        return Traits(
            takes_masks=is_built_in,
            packs=is_built_in or bool(self.pretrained and self.pretrained.packs),
            chunks_loss=self.counts.chunked_loss if self.counts else True,
            fuses_blocks=is_built_in and self.architecture.norm != "layer",
            casts_weights=is_built_in,
            has_zero_gradients=not is_built_in,
        )

    @property
    def architecture(self) -> Architecture:
        keys = ("norm_eps", "rotary_base", "softcap", "tied_head", "embedding_norm")
        own = {key: getattr(self, key) for key in keys if getattr(self, key) is not None}
        return _with_changes(architecture_of(self.arch), **own)

    @property
    def has_boundaries(self) -> bool:
        """Whether attention stops within a row, at a document or a conversation."""
        return self.architecture.documents or bool(self.packed)

    @property
    def needs_mask(self) -> bool:
        """Whether a causal attention kernel is not enough for a row of its context."""
        return self.has_boundaries or self.context > (self.window or self.context)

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
            return [self.window] * self.layers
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
        """The number of pairs of channels in a head that rotate with the position."""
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
    def attention(self) -> Attention:
        return Attention(self.architecture, self.width, self.heads, self.qkv_rows, self.context)

    @property
    def mlp(self) -> Mlp:
        return Mlp(self.width, self.mlp_width, self.architecture.is_gated)

    @property
    def blocks(self) -> list[BlockParts]:
        attending, convolving = (
            BlockParts(self.architecture, mixer, self.mlp, self.lora_rank)
            for mixer in (self.attention, GatedConvolution(self.width))
        )
        return [convolving if self.is_convolution(n) else attending for n in range(self.layers)]

    @property
    def tables(self) -> InputTables:
        features = self.architecture
        hashed = self.bigram_rows + (self.ngram_rows or 0)
        return InputTables(
            self.width,
            rows=self.vocab_size + hashed + (0 if features.rotation else self.context),
            lookups=1 + features.bigrams + NGRAMS * features.ngrams,
            # The layers take these tables in turn.
            value_tables=-(-self.layers // 4) if features.value_embeddings else 0,
            value_shape=(self.vocab_size, self.qkv_rows[2]),
            skips=self.layers // 2 if features.skips else None,
        )

    @property
    def head(self) -> OutputHead:
        tied, softcap = self.architecture.tied_head, self.architecture.softcap
        return OutputHead(self.width, self.vocab_size, tied, softcap, self.lora_rank)

    @property
    def block_parameters(self) -> int:
        if self.counts:
            return self.counts.matrix_parameters
        return sum(block.parameters for block in self.blocks)

    @property
    def parameters(self) -> int:
        """The number of weights in matrices. Norms and biases would add a thousandth."""
        if self.counts:
            return self.counts.parameters
        head = 0 if self.head.is_tied else self.head.parameters
        return self.block_parameters + self.tables.parameters + head

    @property
    def trains_tables(self) -> bool:
        return not self.lora_rank or bool(self.tuned_tables)

    @property
    def trained_parameters(self) -> int:
        if self.counts and not self.lora_rank:
            return self.counts.trained_parameters
        tables = (self.parameters - self.block_parameters) * self.trains_tables
        return tables + sum(block.trained_parameters for block in self.blocks)

    @property
    def flops_per_token(self) -> int:
        if self.counts and not self.lora_rank:
            return self.counts.flops_per_token
        return sum(block.flops for block in self.blocks) + self.head.flops

    def full_context(self, max_length: int | None) -> int:
        """Return the context in use. Tuning a rotary model on a shorter one does not reduce it."""
        is_rotary = self.architecture.rotation and not self.is_custom
        return max(self.context, max_length or 0) if is_rotary else self.context

    def for_conversations(self, new_tokens: bool, **flags: bool) -> Self:
        """Return the shape for tuning on chats. Adapters cannot learn new tokens, so tables do."""
        tables = bool(self.lora_rank) and new_tokens
        flags |= {"packed": self.traits.packs, "tuned_tables": tables}
        return self.model_copy(update={name: is_on or None for name, is_on in flags.items()})

    @property
    def rows_together(self) -> int:
        """The number of which a micro-batch's rows are a multiple."""
        return 2 if self.paired else 1

    def with_layers(self, layers: int) -> Self:
        return self.model_copy(update={"layers": layers, "convolution_layers": None})

    @property
    def representative_layers(self) -> int:
        """The fewest layers that use every skip, and every kind of mixer."""
        return 3 if self.architecture.skips else 1 + self.architecture.convolutions


def read_shape(folder: Path) -> Shape:
    return Shape(**read_versioned(folder / "config.json", VERSION)["shape"])


def trained_tokens(folder: Path, planned: int) -> int:
    """Return the tokens that a model has seen, given those that its recipe names."""
    return int(read_versioned(folder / "config.json", VERSION).get("trained_tokens", planned))


def base_shape(folder: Path) -> Shape | None:
    """Return the starting model's shape, or None for a run from scratch."""
    return read_shape(folder) if (folder / "config.json").exists() else None


def tuned_folders(chat: Path | None) -> dict[str, Path]:
    """Return the folder of each post-training stage that has a model. They lie beside `chat`."""
    folders = {stage: chat.with_name(stage) for stage in TUNING_STAGES} if chat else {}
    return {stage: folder for stage, folder in folders.items() if (folder / "model").exists()}
