"""Operations that read a weight: a projection, a lookup in a table, and a gain or bias.

Under plain autograd, every micro-batch casts each fp32 weight, casts its gradient back, and adds
that to the step's sum. Within `prepared`, a weight is cast once, and the backward pass adds
straight into its fp32 `.grad`, inside the compiled graph. Outside it, these are plain PyTorch.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class UsedRows:
    """The gradient of a large table, for only the rows that a step uses.

    `rows_of` maps inputs to the rows that they look up. The tensors keep their size and place from
    step to step, so that graphs can read them.
    """

    def __init__(self, table: Tensor, count: int, rows_of: Callable[[Tensor], Tensor]) -> None:
        self.rows_of, self.flags = rows_of, table.new_zeros(len(table))
        self.rows = torch.arange(count, device=table.device)  # no two are the same
        self.slots = self.rows.new_zeros(len(table))  # each used row's place among them
        # It takes the table's place wherever `.grad` is kept, and has no memory of its own.
        self.holder = table.new_zeros(()).expand(count, table.size(1)).requires_grad_()

    def flag(self, inputs: Tensor) -> None:
        self.flags.zero_().index_fill_(0, self.rows_of(inputs).flatten(), 1)

    def choose(self) -> None:
        """Take the rows that are flagged, and unused ones for the slots that are left."""
        self.rows.copy_(self.flags.argsort(descending=True, stable=True)[: len(self.rows)])
        self.slots.scatter_(0, self.rows, torch.arange(len(self.rows), device=self.rows.device))


def used_rows(table: Tensor) -> UsedRows | None:
    return getattr(table, "used_rows", None)


def gradient_holder(weight: Tensor) -> Tensor:
    return used.holder if (used := used_rows(weight)) else weight


@contextmanager
def prepared(weights: Sequence[Tensor], casts: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Attach casts and gradient sums to the weights for one step, in which none may change.

    Those of `weights` that have a `.grad` get `grad_sum`, and those in `casts` get `cast`.
    """
    for weight, copy in casts.items():
        vars(weight)["cast"] = copy
    for weight in weights:
        if (grad := gradient_holder(weight).grad) is not None:
            # `.data` has a version counter of its own: each layer writes to the one buffer while
            # the others' parts of it are saved for their backward pass.
            vars(weight)["grad_sum"] = grad.data
    try:
        yield
    finally:
        for weight in weights:
            vars(weight).pop("cast", None)
            vars(weight).pop("grad_sum", None)


def renew_sums(weights: Iterable[Tensor]) -> None:
    """Give each gradient sum a new version counter, before a forward pass that overlaps another.

    In torch 2.10, a compiled graph checks the version of `ctx.total` as that of any saved tensor.
    So one micro-batch's backward pass, which adds to the sum, would invalidate the next one's.
    """
    for weight in weights:
        if (total := grad_sum(weight)) is not None:
            vars(weight)["grad_sum"] = total.data


def cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weight's values in that precision, with no gradient."""
    copy: Tensor = getattr(weight, "cast", weight)
    return copy.detach().to(dtype)


def grad_sum(weight: Tensor) -> Tensor | None:
    """Return the tensor that sums the weight's gradient, or None to leave that to autograd."""
    return getattr(weight, "grad_sum", None) if torch.is_grad_enabled() else None


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `x @ weight.T`, in the precision of `x`."""
    if (total := grad_sum(weight)) is not None:
        y: Tensor = _Linear.apply(x, weight, cast(weight, x.dtype), total)
        return y
    if weight.requires_grad and torch.is_grad_enabled():
        return F.linear(x, weight.to(x.dtype))
    return F.linear(x, cast(weight, x.dtype))


def add_linear(stream: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Compute `stream + linear(x, weight)`. In a step, the matmul adds into the stream itself."""
    if (total := grad_sum(weight)) is None:
        return stream + linear(x, weight)
    y: Tensor = _AddLinear.apply(stream, x, weight, cast(weight, x.dtype), total)
    return y


def lookup(tokens: Tensor, table: Tensor) -> Tensor:
    """Look up the tokens' rows, in fp32."""
    if (total := grad_sum(table)) is not None:
        slots = used.slots if (used := used_rows(table)) else None
        rows: Tensor = _Lookup.apply(tokens, table, total, slots)
        return rows
    return F.embedding(tokens, table).float()


def vector(weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Read a gain or a bias. Compiled, its gradient is added by the kernel that sums it."""
    if torch.compiler.is_compiling() and (total := grad_sum(weight)) is not None:
        weight = _Vector.apply(weight, total)
    return weight.to(dtype)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Compute `total += a @ b`, for an fp32 total and factors in any precision."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif total.is_cuda and not torch.version.hip:  # cuBLAS adds its own fp32 sums, unrounded
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.add_(a @ b)


def _add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    total.index_add_(0, index, rows)


# As operators, so that the compiler calls them as they are. It would split the first in two, and
# make the second add in no fixed order on a CPU.
_OPERATORS = torch.library.Library("lmkiln", "DEF")
for _name, _function in (("add_product", add_product), ("add_rows", _add_rows)):
    _OPERATORS.define(f"{_name}(Tensor(a!) total, Tensor a, Tensor b) -> ()")
    _OPERATORS.impl(_name, _function, "CompositeExplicitAutograd")
    _OPERATORS.impl(_name, lambda *_: None, "Meta")


# Each takes the weight itself and gives it no gradient, so that autograd still calls its hooks.


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, values: Tensor, total: Tensor) -> Tensor:
        ctx.save_for_backward(x, values)
        ctx.total = total
        return F.linear(x, values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, values = ctx.saved_tensors
        torch.ops.lmkiln.add_product(ctx.total, grad.flatten(0, -2).T, x.flatten(0, -2))
        return grad @ values, None, None, None


class _AddLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, x: Tensor, weight: Tensor, values: Tensor, total: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, values)
        ctx.total = total
        ctx.mark_dirty(stream)
        stream.view(-1, len(values)).addmm_(x.flatten(0, -2), values.T)
        return stream

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *_Linear.backward(ctx, grad)


class _Vector(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, total: Tensor) -> Tensor:
        ctx.total = total
        return weight.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.total.add_(grad)
        return None, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, table: Tensor, total: Tensor, slots: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(tokens if slots is None else slots[tokens])
        ctx.total = total
        return F.embedding(tokens, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        (places,) = ctx.saved_tensors
        torch.ops.lmkiln.add_rows(ctx.total, places.flatten(), grad.flatten(0, -2))
        return None, None, None, None
