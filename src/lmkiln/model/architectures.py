"""The built-in architectures, as a table of their features."""

from dataclasses import dataclass, replace
from typing import Final, Literal

Arch = Literal[
    "lfm2", "speedrun3", "modern", "gpt2", "llama", "qwen2", "qwen3", "speedrun", "speedrun2"
]
TRANSFORMERS: Final = "transformers"  # the `arch` of any other model, which that library runs
TAPS = 3  # of every convolution
BIGRAM_ROWS, NGRAM_ROWS = 4, 16  # for each token of the vocabulary
NGRAM_VALUES = 2**28  # at most: 1 GB, and as much again for the gradient
NGRAMS = 2  # rows that a token looks up: for the pair and the triple that it ends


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
    value_embeddings: bool = False  # extra tables are added to every layer's attention values
    skips: bool = False  # from the embedding to every layer, and U-net-wise from early to late
    documents: bool = False  # attention stops at the start of a document
    windows: bool = False  # three layers in four see half the context; all windows start shorter
    convolutions: bool = False  # every second layer has a gated convolution in place of attention
    token_shift: bool = False  # attention and the MLP read a short convolution of their input
    key_shift: bool = False  # half of each head is not rotated, and takes the previous token's key
    keys_as_queries: bool = False  # they start equal, so a token attends to similar tokens
    bigrams: bool = False  # a table of hashed token pairs adds to every layer's input
    ngrams: bool = False  # a larger one, of pairs and triples, adds to the embedding

    @property
    def shifts(self) -> bool:
        return any((self.convolutions, self.token_shift, self.key_shift, self.bigrams, self.ngrams))

    @property
    def is_gated(self) -> bool:
        return self.activation == "swiglu"

    @property
    def adamw_lr(self) -> float:
        """AdamW's peak rate at a width of 128. QK-norm keeps attention stable at a higher one."""
        return 0.008 if self.qk_norm else 0.002


_MODERN = Architecture(
    "weightless",
    1e-6,
    "relu2",
    rotation=-1,
    embedding_norm=True,
    qk_norm=True,
    softcap=15.0,
    zero_init=True,
    rotary_base=100_000.0,
)
_SPEEDRUN = replace(_MODERN, value_embeddings=True, skips=True, documents=True, windows=True)
_SHIFTING = replace(_SPEEDRUN, token_shift=True, key_shift=True, keys_as_queries=True)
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
    "speedrun2": replace(_SHIFTING, bigrams=True),
    "speedrun3": replace(_SHIFTING, skips=False, ngrams=True),
}


# What formulas assume of a user's own model.
_CUSTOM = Architecture("weightless", 1e-6, "relu2", rotation=1, rotary_base=100_000.0)


def architecture_of(arch: str) -> Architecture:
    return ARCHITECTURES.get(arch, _CUSTOM)


def window_scale(step: int, steps: int) -> float:
    """Return the share of their full size that sliding windows have, at a step counted from 1."""
    return min(1.0, 0.25 + 1.5 * step / steps)
