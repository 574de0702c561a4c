"""One layer of the transformer. `config.ARCHITECTURES` says which parts each architecture uses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lmkiln.kernels.attention import Attend
from lmkiln.kernels.block import BlockKernels, HeadWeights, Scaled
from lmkiln.kernels.shifts import Shift
from lmkiln.kernels.weights import grad_sum
from lmkiln.model.architectures import TAPS
from lmkiln.model.dropout import dropout
from lmkiln.model.layers import Linear, Norm
from lmkiln.model.roles import MATRIX, MIXING, Role
from lmkiln.model.shape import Shape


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

        self.attention_norm = Norm(shape)
        if self.convolves:
            self.conv_in = projection("conv_in", (shape.width,) * 3)
            self.taps = mixing(0.0, TAPS, shape.width)
            self.conv_out = projection("conv_out")
        else:
            self.qkv = projection("qkv", shape.qkv_rows)
            self.out = projection("out")
            if architecture.qk_norm:
                self.query_norm, self.key_norm = (Norm(shape, shape.head_size) for _ in "qk")
        self.mlp_norm = Norm(shape)
        self.up = projection("up")
        self.down = projection("down")
        self.value_mix = self.attention_taps = self.mlp_taps = self.key_mix = self.query_gain = None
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
        rotary: Tensor | None,
        values: Tensor | None,
        attend: Attend,
        kernels: BlockKernels,
        dtype: torch.dtype,
        shift: Shift,
        dropout_keys: Tensor | None = None,  # [batch, 2], for the two branches
    ) -> Tensor:
        first, second = (None, None) if dropout_keys is None else dropout_keys.unbind(1)
        y, x = kernels.read_stream(
            x, self.attention_norm.weights, self.attention_taps, shift, dtype
        )
        if self.convolves:
            parts = self._read(self.conv_in, y, kernels)
            convolved = kernels.gated_convolution(parts, self.taps, shift)
            x = self._add(x, self.conv_out, convolved, kernels, first)
        else:
            qkv = self._read(self.qkv, y, kernels)
            heads = kernels.split_heads(qkv, self._head_weights, rotary, self._own(values), shift)
            attended = attend(*(each.transpose(1, 2) for each in heads)).transpose(1, 2).flatten(2)
            x = self._add(x, self.out, (attended, None), kernels, first)
        y, x = kernels.read_stream(x, self.mlp_norm.weights, self.mlp_taps, shift, dtype)
        activation, is_trained = self.architecture.activation, grad_sum(self.up.weight) is not None
        if kernels.add_mlp and is_trained and second is None:
            return kernels.add_mlp(x, y, self.up.weight, self.down.weight, activation)
        neurons = kernels.activate(self._read(self.up, y, kernels), activation)
        return self._add(x, self.down, neurons, kernels, second)

    @property
    def _head_weights(self) -> HeadWeights:
        has_norms = self.architecture.qk_norm
        norms = (self.query_norm.weights, self.key_norm.weights) if has_norms else None
        return HeadWeights(self.heads, norms, self.query_gain, self.key_mix, self.value_mix)

    def _add(
        self, x: Tensor, writer: Linear, branch: Scaled, kernels: BlockKernels, keys: Tensor | None
    ) -> Tensor:
        """Project a branch's activations, and add them to the residual stream."""
        if kernels.add_linear and writer.is_bare and keys is None:
            return kernels.add_linear(x, branch[0], writer.weight)
        y = self._write(writer, branch, kernels)
        return x + (y if keys is None else dropout(y, self.dropout, keys))

    # Tensor parallelism replaces these three, to communicate.

    def _read(self, reader: Linear, y: Tensor, kernels: BlockKernels) -> Tensor:
        out: Tensor = reader(y, kernels.linear)
        return out

    def _write(self, writer: Linear, branch: Scaled, kernels: BlockKernels) -> Tensor:
        activations, scale = branch
        out: Tensor = writer(activations, kernels.linear)
        return out if scale is None else out * scale

    def _own(self, values: Tensor | None) -> Tensor | None:
        return values


RunBlock = Callable[..., Tensor]  # takes the arguments of `Block.compute`
