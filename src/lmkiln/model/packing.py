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


def scored_rows(targets: Tensor, padded_vocab: int, *, whole_chunks: bool) -> Tensor:
    """Return the indices of the flat targets that are scored, so that only those reach the head.

    Unscored ones fill them up to `whole_chunks`, for compiled code, and to one at least.
    """
    unscored = targets == IGNORE
    unit = chunk_rows(targets.device.type, padded_vocab) if whole_chunks else 1
    count = max(1, len(targets) - int(unscored.sum()))
    return unscored.int().argsort(stable=True)[: -(-count // unit) * unit]
