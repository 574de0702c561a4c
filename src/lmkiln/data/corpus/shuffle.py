"""Put documents in the order of a seeded hash of their text, however many there are.

The first few are then a fair sample, whatever order the files had. It is a bucket sort on disk, so
memory holds only a buffer and a thousandth of the text.
"""

import math
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from xxhash import xxh3_64_intdigest

BUCKETS = 1024
BUCKET_KEYS = 2**64 // BUCKETS
BUFFER_BYTES = 2**25

Keyed = tuple[int, bytes]


class Shuffle:
    """Documents that can be read once, in their shuffled order."""

    def __init__(self, folder: Path, wanted_bytes: float) -> None:
        self.folder, self.wanted_bytes = folder, wanted_bytes
        self.total_bytes = 0
        self._sizes = [0] * BUCKETS
        self._kept = BUCKETS  # the buckets from here on would never be read
        self._buffer: dict[int, list[Keyed]] = defaultdict(list)
        self._buffered = 0

    def fill(self, documents: Iterable[str], seed: int) -> None:
        for text in map(str.encode, documents):
            key = xxh3_64_intdigest(text, seed)
            self.total_bytes += len(text)
            self._sizes[key // BUCKET_KEYS] += len(text)
            if self._add(key, text):
                self._narrow()
        self._narrow()

    def __iter__(self) -> Iterator[str]:
        for bucket in range(self._kept):
            previous, later = None, (self._kept - bucket - 1) * BUCKET_KEYS
            for place, (key, text) in enumerate(sorted(self._pop(bucket))):
                if text == previous and later:  # adjacent duplicates would teach a model to copy
                    ahead = xxh3_64_intdigest(place.to_bytes(8), key) % later
                    self._add((bucket + 1) * BUCKET_KEYS + ahead, text)
                else:
                    yield text.decode()
                previous = text

    def _narrow(self) -> None:
        self._kept = min(BUCKETS, 1 + sum(n < self.wanted_bytes for n in accumulate(self._sizes)))

    def _add(self, key: int, text: bytes) -> bool:
        """Add a document, and return whether the buffer was written out."""
        if key // BUCKET_KEYS < self._kept:
            self._buffer[key // BUCKET_KEYS].append((key, text))
            self._buffered += len(text) + 150  # with Python's own objects
        if self._buffered < BUFFER_BYTES:
            return False
        for bucket, documents in self._buffer.items():
            with (self.folder / str(bucket)).open("ab") as file:
                pickle.dump(documents, file)
        self._buffer.clear()
        self._buffered = 0
        return True

    def _pop(self, bucket: int) -> list[Keyed]:
        documents = self._buffer.pop(bucket, [])
        if (path := self.folder / str(bucket)).exists():
            with path.open("rb") as file:
                while file.peek(1):
                    documents += pickle.load(file)
            path.unlink()
        return documents


@contextmanager
def shuffled(
    documents: Iterable[str], seed: int, near: Path, wanted_bytes: float = math.inf
) -> Iterator[Shuffle]:
    """Read all the documents, and keep at least the first `wanted_bytes` of their new order."""
    with tempfile.TemporaryDirectory(prefix=".shuffle-", dir=near) as folder:
        (shuffle := Shuffle(Path(folder), wanted_bytes)).fill(documents, seed)
        yield shuffle
