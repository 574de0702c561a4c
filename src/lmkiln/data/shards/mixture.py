"""The order of a mixture's sequences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from lmkiln.data.shards.order import DataOrder

Weights = Mapping[str, tuple[float, float]]  # by source: before the decay, and during it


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

    def read(self, step: int, rows: range) -> NDArray[np.int64]:
        """Read those rows of the step's batch, in which the sources follow one another."""
        before, after = (self.drawn(n * self.sequences) for n in (step, step + 1))
        parts, row = [], 0
        for name, order in self.orders.items():
            numbers = range(before[name], after[name])
            mine = numbers[max(0, rows.start - row) : max(0, rows.stop - row)]
            parts.append(order.read_sequences(mine))
            row += len(numbers)
        return np.concatenate(parts)
