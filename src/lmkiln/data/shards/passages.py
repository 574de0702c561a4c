"""Cut out of training documents the passages that the validation text has too.

Text is compared as UTF-8 without white space. Every window of the validation text is hashed, so the
training text only needs sampling, at the widest stride that cannot miss a passage.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PASSAGE = 200  # bytes: about 40 words of English. People repeat shorter phrases by chance
QUOTED = 64  # from this length, a whole validation document is a passage too
WINDOW = 48
BOILERPLATE = 10  # text that validation repeats this often, such as a licence, is not cut
BATCH = 2**13  # windows at a time, so that the arrays stay in the CPU's cache
EXCERPT = 100  # characters

_ODD = np.uint64(0x9E3779B97F4A7C15)
_SLICE = 2**16  # bytes, for the same reason as `BATCH`
_APART = b"\xff"  # between documents. UTF-8 never has it, and the index uses another
_WIDE = (0x85, 0xA0, 0x1680, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F, 0x205F, 0x3000)
_WIDE_SPACES = [int.from_bytes(chr(code).encode()) for code in _WIDE]

Span = tuple[int, int]


class Cut(NamedTuple):
    place: int  # how many documents were kept before it
    bytes: int
    start: str


class Passages:
    """An index of the validation documents."""

    def __init__(self, documents: Iterable[str]) -> None:
        self._documents = dict.fromkeys(_squeeze(documents).split(_APART))
        self._lengths = np.unique([*map(len, self._documents)])
        self._long = _Windows((x for x in self._documents if len(x) >= PASSAGE), PASSAGE)
        self._short = _Windows((x for x in self._documents if QUOTED <= len(x) < PASSAGE), QUOTED)

    def without(self, groups: Iterable[list[str]], cuts: list[Cut]) -> Iterator[list[str]]:
        """Yield the documents, split where a passage is cut out, and add each cut to `cuts`."""
        place = 0
        for group in groups:
            kept, spans = list[str](), self._find(_squeeze(group))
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

    def _find(self, text: bytes) -> dict[int, list[Span]]:
        """Return the passages of each squeezed document that has any, in order."""
        ends = np.flatnonzero(np.frombuffer(text + _APART, np.uint8) == ord(_APART))
        starts = np.append(0, ends[:-1] + 1)
        spans: dict[int, list[Span]] = {}
        quoted = [(a, b) for a, b in self._short.matches(text) if text[a:b] in self._documents]
        for start, end in sorted(self._long.matches(text) + quoted):
            number = int(starts.searchsorted(start, side="right")) - 1
            offset = int(starts[number])
            spans.setdefault(number, []).append((start - offset, end - offset))
        for number in np.flatnonzero(np.isin(ends - starts, self._lengths)).tolist():
            if (whole := text[starts[number] : ends[number]]) in self._documents:
                spans[number] = [(0, len(whole))]
        return spans


class _Windows:
    """The sorted hashes of some documents' windows, for finding matches of `least` bytes."""

    def __init__(self, documents: Iterable[bytes], least: int) -> None:
        text, self.least = b"\n".join(documents), least
        self._count = count = max(0, len(text) - WINDOW + 1)
        self._hashes = np.full(count + BOILERPLATE, 2**64 - 1, np.uint64)  # padded for `_has`
        bits = min(27, count.bit_length() + 5)  # a table of hashes' first bits avoids most searches
        self._shift, self._prefixes = np.uint64(64 - bits), np.zeros(2**bits, bool)
        for start in range(0, count, BATCH):
            places = slice(start, min(count, start + BATCH))
            self._hashes[places] = _hash_windows(text, places)
        self._hashes.sort()
        for start in range(0, count, BATCH):
            self._prefixes[self._hashes[start : start + BATCH] >> self._shift] = True

    def matches(self, text: bytes) -> list[Span]:
        """Return the stretches, of `least` bytes or more, whose every window is among these."""
        count, stride = len(text) - WINDOW + 1, self.least - WINDOW + 1
        if count < 1 or not self._count:
            return []
        found = np.zeros(count + 2, bool)  # window n is at n + 1, so that each run has two edges
        for start in range(0, count, BATCH * stride):
            sampled = slice(start, min(count, start + BATCH * stride), stride)
            hits = start + stride * self._has(_hash_windows(text, sampled))
            near = (hits[:, None] + np.arange(1 - stride, stride)).ravel().clip(0, count - 1)
            near = near[near > np.maximum.accumulate(np.append(-1, near))[:-1]]  # each once
            found[near[self._has(_hash_windows(text, near))] + 1] = True
        edges = np.flatnonzero(found[1:] != found[:-1])
        starts, ends = edges[::2], edges[1::2] + WINDOW - 1
        long = ends - starts >= self.least
        return list(zip(starts[long].tolist(), ends[long].tolist(), strict=True))

    def _has(self, hashes: NDArray[np.uint64]) -> NDArray[np.intp]:
        """Return the indices of the hashes that are among these, other than as boilerplate."""
        likely = np.flatnonzero(self._prefixes[hashes >> self._shift])
        likely = likely[hashes[likely].argsort()]  # searching in order suits the CPU's cache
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


def _is_visible(text: bytes) -> NDArray[np.bool_]:
    """Tell which bytes belong to no space or control character."""
    codes = np.frombuffer(text, np.uint8)
    is_visible = codes > ord(" ")
    for length, is_first in ((2, codes == 0xC2), (3, codes - np.uint8(0xE1) < 3)):
        places = np.flatnonzero(is_first)[:, None] + np.arange(length)
        characters = codes[places] @ 256 ** np.arange(length)[::-1]
        is_visible[places[np.isin(characters, _WIDE_SPACES)]] = False
    return is_visible


def _squeeze(documents: Iterable[str]) -> bytes:
    """Join documents, without their white space."""
    text = _APART.join(map(str.encode, documents))
    codes, is_visible = np.frombuffer(text, np.uint8), _is_visible(text)
    parts = (slice(start, start + _SLICE) for start in range(0, len(text), _SLICE))
    return b"".join(codes[part].compress(is_visible[part]).data for part in parts)


def _divide(document: str, spans: Sequence[Span]) -> Iterator[str]:
    """Yield in turn the text outside the spans and within them. Spans do not count white space."""
    text, start = document.encode(), 0
    seen = np.zeros(len(text) + 1, np.int32)  # the visible bytes before each place
    np.cumsum(_is_visible(text), out=seen[1:])
    for index, end in enumerate(seen.searchsorted(np.array(spans, np.int32).ravel()).tolist()):
        while end < len(text) and text[end] & 0xC0 == 0x80:  # within a character, which is kept
            end += -1 if index % 2 else 1
        yield text[start:end].decode()
        start = max(start, end)
    yield text[start:].decode()
