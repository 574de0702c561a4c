"""How far a kernel's result and gradients are from those of its reference on the CPU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lmkiln.hardware.execution import execution_of
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES
from lmkiln.kernels.attention import reference_attention
from lmkiln.kernels.loss import IGNORE, chunked_loss, reference_loss
from lmkiln.kernels.masks import Mask, attention_kernel
from lmkiln.model.shape import Shape

CPU = torch.device("cpu")
Operation = Callable[..., Tensor]


def attention_error(shape: Shape, plan: Plan, masked: bool, device: torch.device) -> float:
    """Return the error of the plan's attention: causal, or `masked` by documents and a window."""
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


def loss_error(shape: Shape, plan: Plan, device: torch.device) -> float:
    """Return the error of the plan's head and loss, with softcap, padding and unscored targets."""
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(300, shape.width, generator=generator)
    head = torch.randn(shape.padded_vocab, shape.width, generator=generator) * 4 / shape.width**0.5
    targets = torch.randint(shape.vocab_size, (300,), generator=generator)
    targets[::7] = IGNORE
    execution = execution_of(plan.but(attention="math"), shape.context, device)
    kernels = execution.loss_rows, execution.head_matmuls
    return _error(
        lambda h, w: reference_loss(h, w, targets, shape.vocab_size, 15.0),
        lambda h, w: chunked_loss(h, w, targets.to(device), shape.vocab_size, 15.0, *kernels),
        [hidden, head],
        [hidden.to(device, DTYPES[plan.precision]), head.to(device)],
    )


def _error(
    reference: Operation, fast: Operation, on_cpu: list[Tensor], on_device: list[Tensor]
) -> float:
    """Return the largest relative error in the result or a gradient; infinite for any NaN."""
    pairs = zip(_with_gradients(reference, on_cpu), _with_gradients(fast, on_device), strict=True)
    errors = torch.stack([(got - wanted).norm() / wanted.norm() for wanted, got in pairs])
    return float(errors.max().nan_to_num(nan=torch.inf, posinf=torch.inf))


def _with_gradients(operation: Operation, inputs: list[Tensor]) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = operation(*inputs)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    gradients = torch.autograd.grad(result, inputs, weights.to(result))
    return [x.detach().float().cpu() for x in (result, *gradients)]
