"""Shifts along time, from which short causal convolutions are made.

A shift gives each position of [batch, time, ...] its predecessor's value, and zeros to a position
that has none. Training, decoding and the scoring of branches differ only in their shift.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Shift = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Previous:
    """The shift of training. `follows` [batch, time] is false where a document starts."""

    follows: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        shifted = F.pad(x[:, :-1], (0, 0) * (x.ndim - 2) + (1, 0))
        return shifted if self.follows is None else shifted * _spread(self.follows, x)


def gathered(x: Tensor, parents: Tensor) -> Tensor:
    """Shift within a tree. `parents` [batch, time] has each position's predecessor, or -1."""
    rows = torch.arange(len(x), device=x.device)[:, None]
    return x[rows, parents] * _spread(parents >= 0, x)


def convolve(x: Tensor, taps: Tensor, shift: Shift) -> Tensor:
    """Convolve each channel over time. The last row of `taps` weighs the present position."""
    *earlier, now = taps.unbind()
    y = now * x
    for tap in reversed(earlier):
        y = y.addcmul(tap, x := shift(x))
    return y


def _spread(flags: Tensor, x: Tensor) -> Tensor:
    return flags.view(*flags.shape, *[1] * (x.ndim - 2))
