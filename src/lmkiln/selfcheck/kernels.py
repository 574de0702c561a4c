"""Each kernel that this device is offered, forward and backward, against its reference."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lmkiln.hardware.plan import Plan
from lmkiln.hardware.ranks import DTYPES, Rank
from lmkiln.kernels.attention import reference_attention
from lmkiln.kernels.loss import IGNORE, chunked_loss, reference_loss
from lmkiln.kernels.masks import Mask, attention_kernel
from lmkiln.model.config import Shape
from lmkiln.training.execution import execution_of
from lmkiln.tuning.verify import TOLERANCE

CPU = torch.device("cpu")
Operation = Callable[..., Tensor]


def check_kernels(shape: Shape, plans: Sequence[Plan], rank: Rank) -> list[dict[str, Any]]:
    """A row for each kernel that the plans name. One that raises is `unavailable`."""
    rows = []
    for plan in {plan.attention: plan for plan in plans}.values():
        for masked in (False, True):
            name = f"{plan.attention} attention, {'documents and window' if masked else 'causal'}"
            rows.append(
                _row(name, plan, partial(_attention_error, shape, plan, masked, rank.device))
            )
    for plan in {plan.loss: plan for plan in plans}.values():
        rows.append(_row(f"{plan.loss} loss", plan, partial(_loss_error, shape, plan, rank.device)))
    return rows


def _row(name: str, plan: Plan, measure: Callable[[], float]) -> dict[str, Any]:
    row = {"kernel": name, "precision": plan.precision}
    try:
        error = measure()
    except Exception as failure:  # such as flash with a mask: the tuner would pass it over too
        return row | {"verdict": "unavailable", "reason": " ".join(str(failure).split())[:300]}
    verdict = "right" if error <= TOLERANCE[plan.precision] else "wrong"
    return row | {"verdict": verdict, "error": error}


def _attention_error(shape: Shape, plan: Plan, masked: bool, device: torch.device) -> float:
    generator, length = torch.Generator().manual_seed(0), shape.context
    inputs = [
        torch.randn(2, heads, length, shape.head_size, generator=generator)
        for heads in (4, 2, 2)  # grouped
    ]
    documents = (torch.rand(2, length, generator=generator) < 4 / length).cumsum(1)

    def mask(on: torch.device) -> Mask:
        return Mask(length, length // 3, documents.to(on)) if masked else Mask(length)

    return _error(
        partial(reference_attention, allowed=mask(CPU).dense(CPU)),
        attention_kernel(plan.attention, mask(device), device),
        inputs,
        [x.to(device, DTYPES[plan.precision]) for x in inputs],
    )


def _loss_error(shape: Shape, plan: Plan, device: torch.device) -> float:
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(300, shape.width, generator=generator)
    head = torch.randn(shape.padded_vocab, shape.width, generator=generator) * 4 / shape.width**0.5
    targets = torch.randint(shape.vocab_size, (300,), generator=generator)
    targets[::7] = IGNORE
    kernel = execution_of(plan.but(attention="math"), shape.context, device).loss_rows
    return _error(
        lambda h, w: reference_loss(h, w, targets, shape.vocab_size, 15.0),
        lambda h, w: chunked_loss(h, w, targets.to(device), shape.vocab_size, 15.0, kernel),
        [hidden, head],
        [hidden.to(device, DTYPES[plan.precision]), head.to(device)],
    )


def _error(
    reference: Operation, fast: Operation, on_cpu: list[Tensor], on_device: list[Tensor]
) -> float:
    """The largest relative error in the result or a gradient; infinite if any is not a number."""
    pairs = zip(_with_gradients(reference, on_cpu), _with_gradients(fast, on_device), strict=True)
    errors = torch.stack([(got - wanted).norm() / wanted.norm() for wanted, got in pairs])
    return float(errors.max().nan_to_num(nan=torch.inf))


def _with_gradients(operation: Operation, inputs: list[Tensor]) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = operation(*inputs)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    gradients = torch.autograd.grad(result, inputs, weights.to(result))
    return [x.detach().float().cpu() for x in (result, *gradients)]
