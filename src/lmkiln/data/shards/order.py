"""Which tokens each step sees: a pure function of the seed and the step.

The stream is cut into windows of `context` targets. Each epoch visits every window once, in an
order of its own. Nothing here has state, and no library's random generator is involved, so the
order is the same for any rank, any machine and any version of NumPy.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from lmkiln.data.shards.format import TokenStream
from lmkiln.errors import LmkilnError

Indices = NDArray[np.uint64]
Weights = Mapping[str, tuple[float, float]]  # by source: before the decay, and during it


def permute(indices: Indices, length: int, key: str) -> Indices:
    """Map indices through a keyed shuffle of range(length), without building the shuffle.

    A Feistel network permutes the next power of four; results past `length` go through it again.
    """
    half = np.uint64(((length - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << int(half)) - 1)
    round_keys = np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8")
    result, pending = indices.copy(), np.ones(len(indices), bool)
    while pending.any():
        left, right = result[pending] >> half, result[pending] & mask
        for round_key in round_keys:
            mixed = (right ^ round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        result[pending] = (left << half) | right
        pending = result >= length
    return result


def share(items: int, rank: int, world_size: int) -> range:
    """Return a rank's part of range(items). Eight items on three ranks are 3, 3 and 2."""
    each, extra = divmod(items, world_size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


@dataclass(frozen=True)
class DataOrder:
    stream: TokenStream
    context: int
    sequences: int  # in a step, over all ranks
    seed: int
    shifted: bool = False  # whether each epoch after the first cuts its windows at another offset
    # For a run that was extended with more data: the order on the stream's first part, and how
    # many sequences were drawn from it.
    earlier: "tuple[DataOrder, int] | None" = None

    def __post_init__(self) -> None:
        if self.windows < 1:
            raise LmkilnError(
                f"The training data has {len(self.stream):,} tokens, too few for one sequence of "
                f"model.context ({self.context:,}). Use more text, or lower model.context."
            )

    @property
    def windows(self) -> int:
        return (len(self.stream) - 1) // self.context

    @property
    def _start(self) -> int:
        """The number of the first sequence that is not the earlier order's."""
        return max(self.earlier[1], self.earlier[0]._all_seen) if self.earlier else 0

    @property
    def _old_windows(self) -> int:
        return self.earlier[0].windows if self.earlier else 0

    @property
    def _all_seen(self) -> int:
        """The number of sequences after which every window has been visited."""
        return self._start + self.windows - self._old_windows

    def read(self, step: int, rows: range) -> NDArray[np.int64]:
        """Read those rows of the step's batch, as [rows, context + 1], with the last target."""
        first = step * self.sequences
        return self.read_sequences(range(first + rows.start, first + rows.stop))

    def read_sequences(self, numbers: Sequence[int]) -> NDArray[np.int64]:
        """Read sequences by their number in the order, which goes on from epoch to epoch."""
        batch = np.empty((len(numbers), self.context + 1), np.int64)
        for row, start in enumerate(self.places(np.array(numbers, np.uint64)).tolist()):
            batch[row] = self.stream.read(start, self.context + 1)
        return batch

    def places(self, numbers: Indices) -> Indices:
        """Return where in the stream each sequence starts."""
        places, own = np.empty_like(numbers), numbers >= self._start
        if self.earlier:
            places[~own] = self.earlier[0].places(numbers[~own])
        old = self._old_windows  # the first epoch on enlarged data has only its new windows
        epochs, windows = np.divmod(numbers[own] - self._start + old, np.uint64(self.windows))
        for epoch in np.unique(epochs).tolist():
            now, first = epochs == epoch, 0 if epoch else old
            drawn = permute(windows[now] - first, self.windows - first, f"{self.seed}/{epoch}")
            windows[now] = (first + drawn) * self.context + self._offset(epoch)
        places[own] = np.minimum(windows, len(self.stream) - self.context - 1)
        return places

    def _offset(self, epoch: int) -> int:
        """Return a multiple of the golden ratio, within a window: any first few lie far apart."""
        return (epoch * 0x9E3779B9 % 2**32) * self.context >> 32 if self.shifted else 0


def apportion(sequences: int, weights: Sequence[float]) -> list[int]:
    """Divide sequences by weight. One more sequence adds to one source, and takes from none."""
    exact, counts = [Fraction(str(weight)) for weight in weights], []  # the same on any machine
    remaining = sum(exact)
    for weight in exact:
        counts.append(int(sequences * weight / remaining + Fraction(1, 2)) if weight else 0)
        sequences, remaining = sequences - counts[-1], remaining - weight
    return counts


def sequences_drawn(total: int, weights: Weights, decay_from: int) -> dict[str, int]:
    """Count each source's part of the first `total` sequences. The decay starts at `decay_from`."""
    early, late = zip(*weights.values(), strict=True)
    counts = apportion(min(total, decay_from), early), apportion(max(0, total - decay_from), late)
    return {name: sum(both) for name, *both in zip(weights, *counts, strict=True)}


@dataclass(frozen=True)
class MixtureOrder:
    """Which source each sequence comes from. Within a source, the order is `DataOrder`'s.

    Nothing is random. Sources take turns, so at any step each has supplied its share to within a
    few sequences.
    """

    orders: Mapping[str, DataOrder]
    weights: Weights
    sequences: int  # in a step, over all ranks
    decay_step: int  # from which the final weights hold
    earlier_decays: Sequence[range] = ()  # of an extended run: their steps have those weights too

    def drawn(self, sequences: int) -> dict[str, int]:
        decays = (*self.earlier_decays, range(self.decay_step, sequences))
        size = self.sequences
        late = sum(len(range(x.start * size, min(x.stop * size, sequences))) for x in decays)
        return sequences_drawn(sequences, self.weights, sequences - late)

    def epochs(self, steps: int) -> dict[str, float]:
        drawn = self.drawn(steps * self.sequences)
        return {name: drawn[name] / order.windows for name, order in self.orders.items()}

    def scored(self, step: int) -> int:
        """Count the step's targets on all ranks together. In text, every token is one."""
        return self.sequences * next(iter(self.orders.values())).context

    def numbers(self, step: int) -> dict[str, range]:
        """Return the sequences that a step takes from each source, by their number in its order."""
        before, after = (self.drawn(n * self.sequences) for n in (step, step + 1))
        return {name: range(before[name], after[name]) for name in self.orders}

    def read(self, step: int, rows: range) -> NDArray[np.int64]:
        """Read those rows of the step's batch, in which the sources follow one another."""
        parts, row = [], 0
        for name, numbers in self.numbers(step).items():
            mine = numbers[max(0, rows.start - row) : max(0, rows.stop - row)]
            parts.append(self.orders[name].read_sequences(mine))
            row += len(numbers)
        return np.concatenate(parts)
