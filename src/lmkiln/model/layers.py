"""The projections, norms and dropout that blocks are made of, and the roles of their weights."""

from collections.abc import Callable
from typing import Literal, Self

import torch
from pydantic import ConfigDict, ValidationError, model_validator
from torch import Tensor, nn

from lmkiln.config import Config, Positive
from lmkiln.distributed.tensors import unallocated
from lmkiln.errors import LmkilnError, suggest
from lmkiln.kernels.block import NormWeights, normalise
from lmkiln.kernels.weights import linear, vector
from lmkiln.model.shape import Shape

Matmul = Callable[[Tensor, Tensor], Tensor]
LORA_SCALE = 2.0  # the customary alpha / rank
LOW_32 = 2**32 - 1


class Role(Config):
    """A weight's role in its model, which decides how it is optimized.

    A module declares them in `weight_roles`, by the weights' names within that module. A `scalar`
    is any weight that acts element by element: a gain, a bias or a mixing factor.
    """

    model_config = ConfigDict(strict=False)

    kind: Literal["matrix", "embedding", "head", "scalar", "adapter"]
    parts: tuple[int, ...] = ()  # the rows of each matrix within a fused one
    normalised: bool = False  # of an embedding whose rows are normalised after the lookup
    row_wise: bool = False  # of an embedding too large for Adam's state. See `RowAdam`
    rate: Positive = 1.0  # of an embedding or scalar: times train.adam_lr

    @model_validator(mode="after")
    def _rate_applies(self) -> Self:
        if self.rate != 1 and self.kind not in ("embedding", "scalar"):
            raise ValueError("only an embedding or a scalar has a rate")
        if self.row_wise and self.kind != "embedding":
            raise ValueError("only an embedding can be row_wise")
        return self


MATRIX, EMBEDDING, HEAD = Role(kind="matrix"), Role(kind="embedding"), Role(kind="head")
SCALAR, ADAPTER = Role(kind="scalar"), Role(kind="adapter")
MIXING = Role(kind="scalar", rate=5)  # the few factors that weigh skips and value embeddings


def declared_roles(model: nn.Module) -> dict[nn.Parameter, Role]:
    """Collect the roles that a model's modules declare. Each is a Role, its fields, or its kind."""
    roles = {}
    for module in model.modules():
        declared = getattr(module, "weight_roles", {})
        weights = dict(module.named_parameters(remove_duplicate=False))
        for name, given in (declared() if callable(declared) else declared).items():
            where = f"{type(module).__name__}.weight_roles has {name}"
            if (weight := weights.get(name)) is None:
                raise LmkilnError(
                    f"{where}, which is not one of its weights.{suggest(name, weights)}"
                )
            try:
                role = Role.model_validate({"kind": given} if isinstance(given, str) else given)
            except ValidationError as invalid:
                raise LmkilnError(f"{where} as {given!r}: {invalid.errors()[0]['msg']}.") from None
            if role.kind in ("matrix", "head") and weight.ndim != 2:
                raise LmkilnError(f"{where} as a {role.kind}, and it has {weight.ndim} dimensions.")
            if role.parts and sum(role.parts) != len(weight):
                raise LmkilnError(f"{where} in parts of {role.parts} rows; it has {len(weight)}.")
            roles[weight] = role
    return roles


class Linear(nn.Module):
    """A projection that runs in its input's precision, with a low-rank adapter if it has a rank."""

    def __init__(
        self, outputs: int, inputs: int, *, bias: bool, rank: int, role: Role = MATRIX
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(unallocated(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.rank = rank
        self.weight_roles = {"weight": role} | ({"bias": SCALAR} if bias else {})
        if rank:
            self.lora_in = nn.Parameter(unallocated(rank, inputs))
            self.lora_out = nn.Parameter(unallocated(outputs, rank))
            self.weight_roles |= {"lora_in": ADAPTER, "lora_out": ADAPTER}

    @property
    def is_bare(self) -> bool:
        """Whether it has neither a bias nor an adapter."""
        return self.bias is None and not self.rank

    def forward(self, x: Tensor, matmul: Matmul = linear, scale: Tensor | None = None) -> Tensor:
        y = matmul(x, self.weight)
        if self.bias is not None:
            y = y + vector(self.bias, x.dtype)
        y = y + self.adaptation(x) if self.rank else y
        return y if scale is None else y * scale

    def adaptation(self, x: Tensor) -> Tensor:
        return linear(LORA_SCALE * linear(x, self.lora_in), self.lora_out)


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


def _hash(x: Tensor) -> Tensor:
    """Mix the low 32 bits. The factors are below 2 ** 31, so that int64 never overflows."""
    x = x & LOW_32
    x = (x ^ (x >> 16)) * 0x21F0AAAD & LOW_32
    return (x ^ (x >> 15)) * 0x735A2D97 & LOW_32


def derive(keys: Tensor, count: int) -> Tensor:
    """Return `count` unrelated numbers below 2 ** 32 for each key, along a new last axis."""
    return _hash(_hash(keys)[..., None] + torch.arange(count, device=keys.device))


def step_key(seed: int, step: int) -> Tensor:
    return _hash(_hash(_hash(torch.tensor(seed)) + (seed >> 32)) + step)


def sequence_keys(seed: int, step: int, rows: range) -> Tensor:
    """Return a key for each of those sequences of a step."""
    return derive(step_key(seed, step), rows.stop)[rows.start :]


def dropout(x: Tensor, rate: float, keys: Tensor) -> Tensor:
    """Drop values of x [batch, time, width], given a key for each sequence.

    The masks are a hash of the seed, the step, the sequence and the place in the model. So every
    micro-batch, process count and device drops the same values, and so does a recomputed pass.
    """
    kept = derive(keys, x.size(1) * x.size(2)).view(x.shape) >= round(rate * 2**32)
    return x * kept / (1 - rate)
