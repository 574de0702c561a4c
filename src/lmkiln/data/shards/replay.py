"""General text for chat tuning to replay. It is kept with the model, which chat tuning reads."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lmkiln.data.config import REPLAY
from lmkiln.data.shards.format import open_stream, write_shards
from lmkiln.data.shards.order import DataOrder, Weights
from lmkiln.data.shards.packed import RowOrder, items_at
from lmkiln.data.tokenizer.tokenizers import Tokenizer, load_tokenizer
from lmkiln.files import read_versioned, write_versioned

VERSION, FOLDER, FILE = 1, "replay", "share.json"
KEPT_TOKENS = 2**22
MOST_SHARE = 0.9  # or a chat might never end


def keep_replay(shards: Path, mix: Weights, tokenizer: Tokenizer, model: Path) -> None:
    if REPLAY in mix:
        ids = open_stream(shards / REPLAY, tokenizer.hash).read(0, KEPT_TOKENS)
        write_shards([ids], model / FOLDER, tokenizer.vocab_size, tokenizer.hash)
        share = mix[REPLAY][1] / sum(final for _, final in mix.values())
        write_versioned(model / FOLDER / FILE, VERSION, {"share": share})


def replay_share(model: Path) -> float:
    file = model / FOLDER / FILE
    return min(MOST_SHARE, read_versioned(file, VERSION)["share"]) if file.exists() else 0


class ReplayOrder:
    """The conversations' order, with rows of general text spread evenly among them.

    Those are new in every epoch: a model would memorise a few that it saw again.
    """

    def __init__(self, own: RowOrder, model: Path, *, packed: bool) -> None:
        self.own, self.share, self.packed = own, replay_share(model), packed
        stream = open_stream(model / FOLDER, load_tokenizer(model).hash)
        self.general = DataOrder(stream, own.data.context, own.sequences, own.seed)

    def read(self, step: int, rows: range) -> NDArray[np.int64]:
        own, general = self._rows(step)
        ids = self.general.read_sequences(general)
        pairs = np.stack((ids[:, :-1], ids[:, 1:]), axis=1)
        if self.packed:  # each begins anew, as a conversation does
            pairs[:, 0, 0] = ~pairs[:, 0, 0]
        return np.concatenate((self.own.data.read(own), pairs))[rows.start : rows.stop]

    def scored(self, step: int) -> int:
        own, general = self._rows(step)
        return int(self.own.data.scored[own].sum()) + len(general) * self.general.context

    def epochs(self, steps: int) -> dict[str, float]:
        return {name: n * (1 - self.share) for name, n in self.own.epochs(steps).items()}

    def _rows(self, step: int) -> tuple[list[int], range]:
        first, last = (n * self.own.sequences for n in (step, step + 1))
        general = range(int(first * self.share), int(last * self.share))
        numbers = range(first - general.start, last - general.stop)
        return items_at(numbers, self.own.data.count, self.own.seed), general
