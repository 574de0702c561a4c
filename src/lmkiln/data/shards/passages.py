"""Cut out of training documents the passages that validation has too.

Text is compared as UTF-8 without its white space. Every window of the validation text is hashed,
so only one window in `STRIDE` of the training text need be, and then those around each match.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PASSAGE = 200  # bytes: about 40 words of English. People repeat shorter phrases by chance
WINDOW, STRIDE = 48, 16  # bytes
QUOTED = WINDOW + STRIDE  # from this length, a whole validation document is a passage
BOILERPLATE = 10  # a window that validation has this often, as a licence or a prompt, is no leak
BATCH = 2**15  # windows at a time, so that the arrays stay in the CPU's cache
EXCERPT = 100  # characters

_ODD = np.uint64(0x9E3779B97F4A7C15)
_SPACES = b" \t\n\r\v\f"
_WIDE_SPACES = "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)

Span = tuple[int, int]


class Cut(NamedTuple):
    place: int  # how many documents were kept before it
    bytes: int
    start: str


class Passages:
    """The validation documents, indexed in about 8 bytes for each of theirs."""

    def __init__(self, documents: Iterable[str]) -> None:
        squeezed = list(map(_squeeze, documents))
        self._documents = set(squeezed)
        text = b"\n".join(dict.fromkeys(squeezed))
        count = max(0, len(text) - WINDOW + 1)
        bits = min(27, count.bit_length() + 5)
        self._shift, self._prefixes = np.uint64(64 - bits), np.zeros(2**bits, bool)
        self._hashes = np.full(count + BOILERPLATE, 2**64 - 1, np.uint64)  # padded for `_has`
        for start in range(0, count, BATCH):
            places = slice(start, min(count, start + BATCH))
            self._hashes[places] = _hash_windows(text, places)
        self._hashes.sort()
        for start in range(0, count, BATCH):
            self._prefixes[self._hashes[start : start + BATCH] >> self._shift] = True

    def without(self, groups: Iterable[list[str]], cuts: list[Cut]) -> Iterator[list[str]]:
        """Yield the documents, of which a cut makes two, and add each cut to `cuts`."""
        place = 0
        for group in groups:
            kept, spans = list[str](), self._find(list(map(_squeeze, group)))
            for number, document in enumerate(group):
                if number not in spans:
                    kept.append(document)
                    continue
                for index, part in enumerate(_divide(document, spans[number])):
                    if index % 2:
                        start = part.lstrip()[:EXCERPT]
                        cuts.append(Cut(place + len(kept), len(part.encode()), start))
                    elif part.strip():
                        kept.append(part)
            place += len(kept)
            if kept:
                yield kept

    def cuts(self, groups: Iterable[list[str]]) -> list[Cut]:
        deque(self.without(groups, cuts := list[Cut]()), maxlen=0)
        return cuts

    def _find(self, documents: Sequence[bytes]) -> dict[int, list[Span]]:
        """Return the passages of each document that has any, in order."""
        text = b" ".join(documents)  # not the index's separator, so no match spans two documents
        starts = np.cumsum([0, *(len(document) + 1 for document in documents)])
        spans: dict[int, list[Span]] = {}
        for start, end in self._matches(text):
            if end - start >= PASSAGE or text[start:end] in self._documents:
                number = int(starts.searchsorted(start, side="right")) - 1
                offset = int(starts[number])
                spans.setdefault(number, []).append((start - offset, end - offset))
        return spans | {n: [(0, len(x))] for n, x in enumerate(documents) if x in self._documents}

    def _matches(self, text: bytes) -> list[Span]:
        """Return the stretches of `QUOTED` bytes or more whose every window validation has."""
        count = max(0, len(text) - WINDOW + 1)
        found = np.zeros(count + 2, bool)  # window n is at n + 1, so that each run has two edges
        for start in range(0, count, BATCH * STRIDE):
            sampled = slice(start, min(count, start + BATCH * STRIDE), STRIDE)
            hits = start + STRIDE * self._has(_hash_windows(text, sampled))
            near = (hits[:, None] + np.arange(1 - STRIDE, STRIDE)).ravel().clip(0, count - 1)
            near = near[near > np.maximum.accumulate(np.append(-1, near))[:-1]]  # each once
            found[near[self._has(_hash_windows(text, near))] + 1] = True
        edges = np.flatnonzero(found[1:] != found[:-1])
        starts, ends = edges[::2], edges[1::2] + WINDOW - 1
        long = ends - starts >= QUOTED
        return list(zip(starts[long].tolist(), ends[long].tolist(), strict=True))

    def _has(self, hashes: NDArray[np.uint64]) -> NDArray[np.intp]:
        """Return the indices of the windows that validation has, other than as boilerplate."""
        likely = np.flatnonzero(self._prefixes[hashes >> self._shift])
        likely = likely[hashes[likely].argsort()]  # searching in order is kinder to the cache
        places = self._hashes.searchsorted(wanted := hashes[likely])
        is_rare = self._hashes[places + BOILERPLATE - 1] != wanted
        return np.sort(likely[(self._hashes[places] == wanted) & is_rare])


def _hash_windows(text: bytes, places: slice | NDArray[np.intp]) -> NDArray[np.uint64]:
    words = np.ndarray((len(text) - 7,), "<u8", text, strides=(1,))  # one starts at every byte
    hashes = np.zeros(len(words[places]), np.uint64)
    for offset in range(0, WINDOW, 8):
        hashes ^= hashes >> np.uint64(32)
        hashes ^= words[offset:][places]
        hashes *= _ODD
    return hashes


def _encode(document: str) -> bytes:
    """Encode text, with each of Unicode's other spaces as as many plain ones as it has bytes."""
    for space in () if document.isascii() else _WIDE_SPACES:
        if space in document:
            document = document.replace(space, " " * len(space.encode()))
    return document.encode()


def _squeeze(document: str) -> bytes:
    return _encode(document).translate(None, _SPACES)


def _divide(document: str, spans: Sequence[Span]) -> Iterator[str]:
    """Yield by turns what lies outside the spans and within them. They count no white space."""
    spaced, text = _encode(document), document.encode()
    start = position = passed = 0
    for index, edge in enumerate(edge for span in spans for edge in span):
        while passed < edge:
            stretch = spaced[position : position + edge - passed]
            position += len(stretch)
            passed += len(stretch.translate(None, _SPACES))
        end = position
        while end < len(text) and text[end] & 0xC0 == 0x80:  # within a character, which is kept
            end += -1 if index % 2 else 1
        yield text[start:end].decode()
        start = max(start, end)
    yield text[start:].decode()
