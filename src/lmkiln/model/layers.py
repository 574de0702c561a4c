"""The projections and norms that blocks are made of."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lmkiln.kernels.block import NormWeights, normalise
from lmkiln.kernels.weights import linear, vector
from lmkiln.model.roles import ADAPTER, MATRIX, SCALAR, Role
from lmkiln.model.shape import Shape

LORA_SCALE = 2.0  # the customary alpha / rank


class Linear(nn.Module):
    """A projection that runs in its input's precision, with a low-rank adapter if it has a rank."""

    def __init__(
        self, outputs: int, inputs: int, *, bias: bool, rank: int, role: Role = MATRIX
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.rank = rank
        self.weight_roles = {"weight": role} | ({"bias": SCALAR} if bias else {})
        if rank:
            self.lora_in = nn.Parameter(torch.zeros(rank, inputs))
            self.lora_out = nn.Parameter(torch.zeros(outputs, rank))
            self.weight_roles |= {"lora_in": ADAPTER, "lora_out": ADAPTER}

    @property
    def is_bare(self) -> bool:
        """Whether it is its matmul and no more."""
        return self.bias is None and not self.rank

    def forward(self, x: Tensor, matmul: Callable[[Tensor, Tensor], Tensor] = linear) -> Tensor:
        y = matmul(x, self.weight)
        if self.bias is not None:
            y = y + vector(self.bias, x.dtype)
        return y + self.adaptation(x) if self.rank else y

    def adaptation(self, x: Tensor) -> Tensor:
        return linear(LORA_SCALE * linear(x, self.lora_in), self.lora_out)

    @torch.no_grad()
    def merged_weight(self) -> Tensor:
        return self.weight + LORA_SCALE * self.lora_out @ self.lora_in


class Norm(nn.Module):
    """LayerNorm or RMSNorm."""

    def __init__(self, shape: Shape, size: int | None = None) -> None:
        super().__init__()
        size = size or shape.width
        kind, self.eps = shape.architecture.norm, shape.architecture.norm_eps
        self.weight = None if kind == "weightless" else nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size)) if kind == "layer" else None
        self.weight_roles = {name: SCALAR for name, _ in self.named_parameters()}

    @property
    def weights(self) -> NormWeights:
        return NormWeights(self.eps, self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return normalise(x, self.weights)
