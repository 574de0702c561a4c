"""One layer of the transformer: a mixer, which moves information between tokens, and an MLP.

Each kind of mixer is a kind of block, so that its weights are stored under the block's own name. A
new mixer is a class in `costs`, a class here, and a row of `BLOCKS`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lmkiln.kernels.attention import Attend
from lmkiln.kernels.block import BlockKernels, HeadWeights, Scaled, Shift
from lmkiln.kernels.weights import grad_sum
from lmkiln.model.architectures import TAPS
from lmkiln.model.costs import Attention, BlockParts, GatedConvolution
from lmkiln.model.layers import MIXING, Linear, Norm, Role, dropout
from lmkiln.model.shape import Shape

# In this order, because the checkpoint of a user's optimizer knows weights by their position.
MIXING_WEIGHTS = ("taps", "value_mix", "attention_taps", "mlp_taps", "key_mix", "query_gain")
RunBlock = Callable[..., Tensor]  # takes the arguments of `Block.compute`


class Surroundings(NamedTuple):
    """What a mixer is given besides its input."""

    rotary: Tensor | None
    values: Tensor | None  # from a value embedding
    attend: Attend
    shift: Shift


class Block(nn.Module):
    attention_taps: Tensor | None
    mlp_taps: Tensor | None

    def __init__(self, shape: Shape, parts: BlockParts) -> None:
        super().__init__()
        self.architecture = architecture = shape.architecture
        self.dropout = shape.dropout or 0.0

        def projection(name: str, fused_rows: tuple[int, ...] = ()) -> Linear:
            role = Role(kind="matrix", parts=fused_rows)
            bias = architecture.bias or (architecture.qkv_bias and name == "qkv")
            return Linear(*parts.matrices[name], bias=bias, rank=shape.lora_rank, role=role)

        for name in MIXING_WEIGHTS:
            self.register_parameter(name, None)
        if architecture.token_shift:
            self.attention_taps, self.mlp_taps = (_full(0.0, TAPS, shape.width) for _ in range(2))
        self.attention_norm = Norm(shape)
        self.build_mixer(shape, projection)
        self.mlp_norm = Norm(shape)
        self.up, self.down = projection("up"), projection("down")
        self.weight_roles = {name: MIXING for name, _ in self.named_parameters(recurse=False)}

    def build_mixer(self, shape: Shape, projection: Callable[..., Linear]) -> None:
        raise NotImplementedError

    def mix(self, y: Tensor, given: Surroundings, kernels: BlockKernels) -> tuple[Scaled, Linear]:
        """Return the mixer's activations, and the projection that takes them to the stream."""
        raise NotImplementedError

    def forward(self, run: RunBlock, *arguments: Any) -> Tensor:
        """Run `compute` through `run`, which compiles or recomputes it inside FSDP2's hooks."""
        return run(self, *arguments)

    def compute(
        self,
        x: Tensor,
        given: Surroundings,
        kernels: BlockKernels,
        dtype: torch.dtype,
        dropout_keys: Tensor | None = None,  # [batch, 2], for the two branches
    ) -> Tensor:
        first, second = (None, None) if dropout_keys is None else dropout_keys.unbind(1)
        read, shift = kernels.read_stream, given.shift
        y, x = read(x, self.attention_norm.weights, self.attention_taps, shift, dtype)
        x = self._add(x, *self.mix(y, given, kernels), kernels, first)
        y, x = read(x, self.mlp_norm.weights, self.mlp_taps, shift, dtype)
        activation, is_trained = self.architecture.activation, grad_sum(self.up.weight) is not None
        if kernels.add_mlp and is_trained and second is None:
            return kernels.add_mlp(x, y, self.up.weight, self.down.weight, activation)
        neurons = kernels.activate(self.up(y, kernels.linear), activation)
        return self._add(x, neurons, self.down, kernels, second)

    def _add(
        self, x: Tensor, branch: Scaled, writer: Linear, kernels: BlockKernels, keys: Tensor | None
    ) -> Tensor:
        """Project a branch's activations, and add them to the residual stream."""
        activations, scale = branch
        if kernels.add_linear and writer.is_bare and keys is None:
            return kernels.add_linear(x, activations, writer.weight)
        y: Tensor = writer(activations, kernels.linear, scale)
        return x + (y if keys is None else dropout(y, self.dropout, keys))


class AttentionBlock(Block):
    def build_mixer(self, shape: Shape, projection: Callable[..., Linear]) -> None:
        self.heads: tuple[int, ...] = (shape.heads, shape.kv_heads, shape.kv_heads)
        self.qkv, self.out = projection("qkv", shape.qkv_rows), projection("out")
        if self.architecture.qk_norm:
            self.query_norm, self.key_norm = (Norm(shape, shape.head_size) for _ in "qk")
        if self.architecture.value_embeddings:
            self.value_mix = _full(0.5, 2)
        if self.architecture.key_shift:
            self.key_mix = _full(1.0, shape.kv_heads, shape.head_size)
            self.key_mix.data.view(shape.kv_heads, 2, -1)[..., : shape.rotary_pairs] = 0
            self.query_gain = _full(1.0, shape.heads, 1)

    def mix(self, y: Tensor, given: Surroundings, kernels: BlockKernels) -> tuple[Scaled, Linear]:
        has_norms, qkv = self.architecture.qk_norm, self.qkv(y, kernels.linear)
        norms = (self.query_norm.weights, self.key_norm.weights) if has_norms else None
        weights = HeadWeights(self.heads, norms, self.query_gain, self.key_mix, self.value_mix)
        q, k, v = kernels.split_heads(qkv, weights, given.rotary, given.values, given.shift)
        attended = given.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return (attended.transpose(1, 2).flatten(2), None), self.out


class ConvolutionBlock(Block):
    def build_mixer(self, shape: Shape, projection: Callable[..., Linear]) -> None:
        self.conv_in = projection("conv_in", (shape.width,) * 3)
        self.taps = _full(0.0, TAPS, shape.width)
        self.conv_out = projection("conv_out")

    def mix(self, y: Tensor, given: Surroundings, kernels: BlockKernels) -> tuple[Scaled, Linear]:
        gated = self.conv_in(y, kernels.linear)
        return kernels.gated_convolution(gated, self.taps, given.shift), self.conv_out


BLOCKS = {Attention: AttentionBlock, GatedConvolution: ConvolutionBlock}


def _full(start: float, *size: int) -> nn.Parameter:
    return nn.Parameter(torch.full(size, start))
