"""Lay the few sequences of one step out as rows. Their lengths are known only when it is taken."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.data.shards.packed import UNSCORED

Pairs = NDArray[np.int32]  # a sequence's inputs and targets, as [length, 2]
LENGTH_UNIT = 8  # so that a run sees fewer shapes


class Rows(NamedTuple):
    inputs: Tensor  # [rows, length], where the length is at most the context
    targets: Tensor
    owners: Tensor  # the number of the sequence that each place belongs to; 0 for padding


def laid_out(sequences: Sequence[Pairs], context: int, together: int, *, packed: bool) -> Rows:
    """Fill the fewest rows about evenly.

    Each `together` sequences go to as many adjacent rows, and have the same ordinal in each.
    """
    lengths = np.array([len(pairs) for pairs in sequences], int).reshape(-1, together)
    count = -(-int(lengths.sum(0).max()) // context) if packed else len(lengths)
    while (shelves := _shelves(lengths, count, context)) is None:
        count += 1
    longest = max((int(lengths[shelf].sum(0).max()) for shelf in shelves), default=1)
    table = np.zeros(
        (3, count * together, min(context, longest + -longest % LENGTH_UNIT)), np.int64
    )
    table[1] = UNSCORED
    for row in range(count * together):
        shelf, side = divmod(row, together)
        start = 0
        for number in (item * together + side for item in shelves[shelf]):
            place = table[:, row, start : (start := start + len(sequences[number]))]
            place[:2], place[2] = sequences[number].T, number
    return Rows(*torch.from_numpy(table))


def _shelves(lengths: NDArray[np.int64], count: int, context: int) -> list[list[int]] | None:
    """Give each item, from the longest, to the rows where it ends soonest, if all then fit."""
    loads, shelves = np.zeros((count, lengths.shape[1]), int), [list[int]() for _ in range(count)]
    for item in np.argsort(-lengths.max(1), kind="stable").tolist():
        ends = (loads + lengths[item]).max(1)
        if ends[shelf := int(ends.argmin())] > context:
            return None
        loads[shelf] += lengths[item]
        shelves[shelf].append(item)
    return shelves
