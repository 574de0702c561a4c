"""Which tokens each row of a cache holds, so that a shared beginning is computed once."""

from collections.abc import Collection, Sequence

import numpy as np

from lmkiln.model.cache import Cache
from lmkiln.model.protocol import Prompt

EMPTY = -1
WORTH_A_PASS = 16  # tokens: to share this many more, a prompt waits until another has been read


class Rows:
    """A row keeps its tokens after its sequence has ended, until the row is needed again."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.tokens = cache, np.full((0, 0), EMPTY)
        self._by_age: list[int] = []  # the rows, from the one that has been unused for longest

    @property
    def count(self) -> int:
        return len(self.tokens)

    @property
    def length(self) -> int:
        return int(self.tokens.shape[1])

    def resize(self, count: int, length: int) -> None:
        self.cache.resize(count, length)
        kept, self.tokens = self.tokens[:count, :length], np.full((count, length), EMPTY)
        self.tokens[: len(kept), : kept.shape[1]] = kept
        self._by_age = [*range(len(kept), count), *(row for row in self._by_age if row < count)]

    def note(self, row: int, tokens: list[int]) -> None:
        """Record what a row holds now."""
        self.tokens[row, : len(tokens)], self.tokens[row, len(tokens) :] = tokens, EMPTY
        self._by_age.remove(row)
        self._by_age.append(row)

    def forget(self) -> None:
        self.tokens[:] = EMPTY

    def swap(self, a: int, b: int) -> None:
        self.cache.copy([a, b], [b, a], int((self.tokens[[a, b]] != EMPTY).sum(1).max()))
        self.tokens[[a, b]] = self.tokens[[b, a]]
        self._by_age = [{a: b, b: a}.get(row, row) for row in self._by_age]

    def fill(self, texts: Sequence[list[int]], busy: Collection[int]) -> list[int]:
        """Read each text into a row that is not busy, and return those rows."""
        taken, unread = list[int](), list[Prompt]()
        for text in texts:
            shared = (self.tokens[:, : len(text)] == text).cumprod(1).sum(1)
            ready = shared.copy()
            for prompt in unread:
                ready[prompt.row] = min(shared[prompt.row], prompt.known)
            if shared.max() >= ready.max() + WORTH_A_PASS:
                self.cache.prefill(unread)
                unread, ready = [], shared
            free = [row for row in self._by_age if row not in busy and row not in taken]
            source, known = int(ready.argmax()), int(ready.max())
            # A text that goes on from a row, as a chat's next turn does, takes that row over.
            goes_on = source in free and 2 * known > (self.tokens[source] != EMPTY).sum()
            taken.append(row := source if goes_on else free[0])
            if known and row != source:
                self.cache.copy([source], [row], known)
            self.note(row, text)
            unread.append(Prompt(row, text, known))
        self.cache.prefill(unread)
        return taken
