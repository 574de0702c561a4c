"""Rows that hold several conversations, of which none sees another.

The first token of each is given as its complement, ~id, which is negative. So a batch stays one
tensor, which micro-batching, padding and tuning treat like any other.
"""

import torch
from torch import Tensor

from lmkiln.kernels.loss import IGNORE, chunk_rows


def unpack(inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens, whether each starts a conversation, and its position within its own."""
    starts = inputs < 0
    places = torch.arange(inputs.size(1), device=inputs.device)
    # A running maximum, by the conversations' numbers: Apple's GPUs lack cummax.
    numbers = starts.cumsum(1)
    return inputs.where(~starts, ~inputs), starts, places - torch.searchsorted(numbers, numbers)


def count_head_rows(targets: Tensor, padded_vocab: int, *, whole_chunks: bool) -> int:
    """Count the rows that reach the head: those that are scored. This waits for the device.

    Unscored ones fill them up to `whole_chunks`, so that few shapes occur, and to one at least.
    """
    unit = chunk_rows(targets.device.type, padded_vocab) if whole_chunks else 1
    count = max(1, int((targets != IGNORE).sum()))
    return min(targets.numel(), -(-count // unit) * unit)


def scored_first(targets: Tensor) -> Tensor:
    """Return the indices of the flat targets, the scored ones first."""
    return (targets == IGNORE).int().argsort(stable=True)
