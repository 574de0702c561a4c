"""The parts of a transformer, each with its own weights, FLOPs and memory. This needs no torch.

A block is a mixer and an MLP. FLOPs and bytes are for one token, forward and backward.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lmkiln.model.architectures import Architecture

Matrices = dict[str, tuple[int, int]]  # the (outputs, inputs) of each projection, by name


class Mode(NamedTuple):
    """The parts of a plan that decide which tensors are saved for the backward pass."""

    item: int  # bytes of an activation
    stream: int  # bytes of a value of the residual stream
    ways: int  # ranks that split each layer; within a branch, each has its own heads and neurons
    precision: str
    attention: str
    fused: bool  # with Triton's block kernels
    compiled: bool
    on_cuda: bool


@dataclass(frozen=True)
class Attention:
    architecture: Architecture
    width: int
    heads: int
    qkv_rows: tuple[int, int, int]
    context: int

    @property
    def matrices(self) -> Matrices:
        return {"qkv": (sum(self.qkv_rows), self.width), "out": (self.width, self.qkv_rows[0])}

    @property
    def mixing_flops(self) -> int:
        """The FLOPs outside its projections, counted over the whole context as is customary."""
        return 12 * self.context * self.qkv_rows[0]

    def saved_bytes(self, mode: Mode) -> int:
        features = self.architecture
        width, heads, keys = (n // mode.ways for n in (self.width, self.heads, self.qkv_rows[1]))
        in_fp32 = 2 * heads * self.context if mode.attention == "math" else 0  # the scores
        values = 2 * width + (2 + features.value_embeddings) * keys  # q, k, v and the result
        if mode.fused:
            return mode.item * (values + width + keys) + 4 * in_fp32
        copies = bool(features.rotation) + (features.qk_norm and mode.on_cuda)  # of q and k
        if features.qk_norm and not mode.on_cuda:
            in_fp32 += width + keys
        if mode.compiled and (features.is_gated or mode.precision == "fp8"):
            copies -= 1  # the compiler then does not keep them unrotated
        if mode.attention == "strips":
            values += heads * self.context * 3 // 4 + width
        values += copies * (width + keys) + 2 * keys * features.key_shift
        return mode.item * values + 4 * in_fp32


@dataclass(frozen=True)
class GatedConvolution:
    width: int
    mixing_flops = 0  # a few for each channel, which are not counted

    @property
    def matrices(self) -> Matrices:
        return {"conv_in": (3 * self.width, self.width), "conv_out": (self.width, self.width)}

    def saved_bytes(self, mode: Mode) -> int:
        tensors = 4 if mode.fused else 3 if mode.compiled else 8
        return tensors * mode.item * (self.width // mode.ways)


@dataclass(frozen=True)
class Mlp:
    width: int
    neurons: int
    is_gated: bool

    @property
    def up_rows(self) -> tuple[int, ...]:
        return (self.neurons,) * (2 if self.is_gated else 1)

    @property
    def matrices(self) -> Matrices:
        return {"up": (sum(self.up_rows), self.width), "down": (self.width, self.neurons)}

    def saved_bytes(self, mode: Mode) -> int:
        neurons, is_fp8 = self.neurons // mode.ways, mode.precision == "fp8"
        if (self.is_gated or is_fp8) and not (mode.fused or mode.compiled):  # every intermediate
            return mode.item * neurons * (5 if mode.precision == "fp16" else 4)
        # The activation's inputs and its result, which an FP8 matmul keeps in one byte.
        return mode.item * neurons * (3 if self.is_gated else 2) - neurons * is_fp8


@dataclass(frozen=True)
class BlockParts:
    architecture: Architecture
    mixer: Attention | GatedConvolution
    mlp: Mlp
    lora_rank: int

    @cached_property
    def matrices(self) -> Matrices:
        return self.mixer.matrices | self.mlp.matrices

    @property
    def parameters(self) -> int:
        return sum(rows * columns for rows, columns in self.matrices.values())

    @property
    def trained_parameters(self) -> int:
        return self.lora_rank * sum(map(sum, self.matrices.values())) or self.parameters

    @property
    def flops(self) -> int:
        return _flops_per_weight(self.lora_rank) * self.parameters + self.mixer.mixing_flops

    def saved_bytes(self, mode: Mode) -> int:
        width, has_shifts = self.mlp.width, self.architecture.token_shift
        branches = self.mixer.saved_bytes(mode) + self.mlp.saved_bytes(mode)
        if mode.fused:  # only each norm's output is kept, and its input too if that is shifted
            return branches + mode.item * width * (4 if has_shifts else 2)
        norms = 2 * width * (mode.stream + mode.item)  # each one's input and output
        if self.architecture.norm == "rms" and not mode.on_cuda:
            norms += 2 * width * 4  # unfused, it also keeps its output before the gain
        if has_shifts:  # compiled, the shifted inputs are computed again
            norms += mode.item * width * (2 if mode.compiled else 7)
        if mode.precision == "fp8":  # matmuls keep their inputs in one byte, but attention does not
            norms += width // mode.ways - 2 * width
        return branches + norms


@dataclass(frozen=True)
class InputTables:
    """The embedding, the other tables that tokens are looked up in, and the skips they feed."""

    width: int
    rows: int  # of the tables that have that width: tokens, learnt positions and bigrams
    lookups: int  # for each token: its embedding, and any bigram
    value_tables: int
    value_shape: tuple[int, int]
    skips: int | None  # the layer outputs that U-net skips keep; None without skips

    @property
    def parameters(self) -> int:
        return self.rows * self.width + self.value_tables * math.prod(self.value_shape)

    def saved_bytes(self, mode: Mode) -> int:
        in_stream = self.value_tables + self.lookups - 1 + (self.skips or 0)
        return self.width * (4 * (1 + self.value_tables) + mode.stream * in_stream)

    def summed_bytes(self, item: int) -> int:
        """Return what tensor parallelism adds up: each lookup in fp32, and the values' gradient."""
        return 4 * self.lookups * self.width + self.value_tables * self.value_shape[1] * (4 + item)


@dataclass(frozen=True)
class OutputHead:
    width: int
    vocab_size: int
    is_tied: bool
    softcap: float
    lora_rank: int

    @property
    def parameters(self) -> int:
        """Its weights, which are the embedding's if it is tied."""
        return self.vocab_size * self.width

    @property
    def flops(self) -> int:
        return _flops_per_weight(self.lora_rank) * self.parameters

    def bytes_per_logit(self, item: int, *, fused: bool) -> int:
        if fused:
            return item
        fp32_copies = (item == 2) + bool(self.softcap)
        return item + 4 * fp32_copies + (2 if item == 2 else 0)  # and the gradient, cast back


def _flops_per_weight(lora_rank: int) -> int:
    return 4 if lora_rank else 6  # a frozen matrix needs no gradient of its own
