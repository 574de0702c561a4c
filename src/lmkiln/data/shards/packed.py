"""Conversations as rows of `context` targets. No conversation is divided between two rows.

These files live only while a chat is tuned, so they have no version.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lmkiln.data.shards.order import permute
from lmkiln.data.tokenizer.template import Tokenized

UNSCORED = -1  # the loss kernels' IGNORE


@dataclass
class Packing:
    """Counts of the conversations that were packed, cut and dropped."""

    conversations: int = 0
    cut: int = 0  # at the context
    dropped: int = 0  # of those, the ones that kept no token of the assistant's
    unreasoned: int = 0  # whose reasoning the template left out
    rows: int = 0
    tokens: int = 0
    scored: int = 0


def pairs_of(conversation: Tokenized, context: int, *, packed: bool) -> NDArray[np.int32]:
    """Return the inputs and targets as [length, 2], up to the last target within the context."""
    ids = np.array(conversation.ids[: context + 1], np.int32)
    targets = np.full_like(ids, UNSCORED)
    for reply in conversation.replies:
        targets[reply.start : reply.stop] = ids[reply.start : reply.stop]
    length = np.flatnonzero(targets != UNSCORED).max(initial=0)
    pairs = np.stack((ids[:length], targets[1 : length + 1]), axis=1)
    if packed:  # as the transformer's `_unpack` reads it
        pairs[:1, 0] = ~pairs[:1, 0]
    return pairs


def write_rows(
    conversations: Iterable[Tokenized],
    folder: Path,
    context: int,
    *,
    packed: bool,
    alone: bool = False,
) -> Packing:
    """Write the conversations' inputs and targets, and which of them share each row.

    With `alone`, none shares a row yet, although they are marked to be `packed` later.
    """
    result, lengths, scored = Packing(), [], []
    folder.mkdir(parents=True)
    with (folder / "pairs.bin").open("wb") as file:
        for conversation in conversations:
            pairs = pairs_of(conversation, context, packed=packed)
            result.conversations += 1
            result.unreasoned += conversation.lacks_reasoning
            result.cut += any(reply.stop > context + 1 for reply in conversation.replies)
            if not len(pairs):
                result.dropped += 1
                continue
            file.write(pairs.data)
            lengths.append(len(pairs))
            scored.append(int((pairs[:, 1] != UNSCORED).sum()))
    rows = (
        fill_rows(lengths, context) if packed and not alone else [[n] for n in range(len(lengths))]
    )
    np.savez(
        folder / "rows.npz",
        starts=[0, *accumulate(lengths)],
        members=[*chain.from_iterable(rows)],
        first_members=[0, *accumulate(map(len, rows))],
        scored=[sum(scored[n] for n in row) for row in rows],
    )
    result.rows, result.tokens, result.scored = len(rows), sum(lengths), sum(scored)
    return result


def fill_rows(lengths: Sequence[int], context: int) -> list[list[int]]:
    """Group the items into rows: each takes the longest item left, and those that fill it best.

    Best-fit packing would leave up to an eighth of a row empty when lengths are similar. Items of
    one length are taken in a fixed shuffle, which separates a file's neighbours.
    """
    numbers = np.arange(len(lengths), dtype=np.uint64)
    shuffled = permute(numbers, len(lengths), "packing").tolist() if lengths else []
    waiting: dict[int, list[int]] = {}  # by length, from the longest
    for item in sorted(shuffled, key=lambda n: -lengths[n]):
        waiting.setdefault(lengths[item], []).append(item)
    rows = []
    while waiting:
        pattern = _fullest_row(waiting, context)
        for _ in range(min(len(waiting[length]) // n for length, n in pattern.items())):
            rows.append([waiting[length].pop() for length in pattern.elements()])
        for length in pattern:
            if not waiting[length]:
                del waiting[length]
    return rows


def _fullest_row(waiting: Mapping[int, list[int]], context: int) -> Counter[int]:
    """Return one row's lengths, by subset sum. Long items are tried first, to keep short ones."""
    longest = next(iter(waiting))
    room, sums = context - longest, 1  # bit n of `sums` says whether some items add up to n
    tried = []  # each item's length, and the sums before it
    for length, items in waiting.items():
        for _ in range(min(len(items) - (length == longest), room // length)):
            tried.append((length, sums))
            sums = (sums | sums << length) & ((2 << room) - 1)
        if sums >> room:
            break
    row, total = Counter([longest]), sums.bit_length() - 1
    for length, before in reversed(tried):
        if not before >> total & 1:
            row[length] += 1
            total -= length
    return row


class PackedRows:
    def __init__(self, folder: Path, context: int) -> None:
        self.context, self._pairs = context, np.memmap(folder / "pairs.bin", np.int32, "r")
        with np.load(folder / "rows.npz") as index:
            self._starts, self._members = index["starts"], index["members"]
            self._first_members = index["first_members"]
            self.scored: NDArray[np.int64] = index["scored"]  # the targets in each row
        self.count, self.tokens = len(self.scored), int(self._starts[-1])
        self.lengths = np.diff(self._starts)  # of the conversations

    def __len__(self) -> int:
        """Return the tokens that reading all of it computes, padding included."""
        return self.count * self.context

    def pairs(self, conversation: int) -> NDArray[np.int32]:
        start, stop = self._starts[conversation : conversation + 2]
        return np.array(self._pairs[2 * start : 2 * stop]).reshape(-1, 2)

    def read(self, rows: Sequence[int]) -> NDArray[np.int64]:
        """Read those rows as [rows, 2, context]: their inputs, then their targets."""
        batch = np.zeros((len(rows), 2, self.context), np.int64)
        batch[:, 1] = UNSCORED
        for own, row in zip(batch, rows, strict=True):
            members = self._members[self._first_members[row] : self._first_members[row + 1]]
            pairs = np.concatenate([self.pairs(n) for n in members])
            own[:, : len(pairs)] = pairs.T
        return batch


@dataclass(frozen=True)
class RowOrder:
    """Which rows each step sees: every epoch visits each once, in an order of its own."""

    data: PackedRows
    sequences: int  # in a step, over all ranks
    seed: int

    def read(self, step: int, rows: range) -> NDArray[np.int64]:
        return self.data.read(self._rows(step)[rows.start : rows.stop])

    def scored(self, step: int) -> int:
        """Count the step's targets on all ranks together, by which each rank divides its loss."""
        return int(self.data.scored[self._rows(step)].sum())

    def epochs(self, steps: int) -> dict[str, float]:
        return {"": steps * self.sequences / self.data.count}

    def _rows(self, step: int) -> list[int]:
        return drawn_items(step, self.sequences, self.data.count, self.seed)


def drawn_items(step: int, size: int, count: int, seed: int) -> list[int]:
    """Return the `size` items that a step takes, out of `count`."""
    return items_at(range(step * size, (step + 1) * size), count, seed)


def items_at(places: range, count: int, seed: int) -> list[int]:
    """Return the items at those places in an order that goes on from epoch to epoch."""
    epochs, items = np.divmod(np.array(places, np.uint64), np.uint64(count))
    for epoch in np.unique(epochs).tolist():
        now = epochs == epoch
        items[now] = permute(items[now], count, f"{seed}/{epoch}")
    return [int(item) for item in items]
