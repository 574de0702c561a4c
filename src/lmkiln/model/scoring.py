"""The loss of a model on held-out tokens."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lmkiln.model.build import Model
from lmkiln.model.transformer import PLAIN, Execution


@torch.no_grad()
def total_loss(
    model: Model, batches: Iterable[tuple[Tensor, Tensor]], execution: Execution = PLAIN
) -> float:
    """Sum the loss over all targets, in nats, so that their batching does not matter."""
    return summed([model.loss(inputs, targets, execution) for inputs, targets in batches])


def summed(losses: list[Tensor]) -> float:
    return torch.stack(losses).cpu().double().sum().item() if losses else 0.0
