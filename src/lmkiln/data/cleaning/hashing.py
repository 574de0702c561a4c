"""Hash the word n-grams of many documents at once, and find similar documents with MinHash.

Case, punctuation and spacing make no difference. Each Chinese or Japanese character is a word.

A signature is the low 16 bits of each of 128 minima, so a band of four is one 64-bit number. Two
documents that agree in any band are compared in all 128, which estimates their Jaccard similarity.
At a similarity of 0.6, 99% of pairs share a band.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from unicodedata import ucd_3_2_0  # the one version of Unicode that every Python has

import numpy as np
from numpy.typing import NDArray
from rensa import RMinHash

Hashes = NDArray[np.uint64]
Offsets = NDArray[np.int64]

SLICE = 2**16  # characters at a time, so that the arrays stay in the CPU's cache
ODD = 0x9E3779B97F4A7C15
ALONE = 2**31  # marks a character that is a word by itself
IDEOGRAPHS = ((0x3040, 0x3100), (0x3400, 0xA000), (0xF900, 0xFB00), (0x20000, 0x40000))
WORDS, SLOTS, BANDS, SEED = 5, 128, 32, 0
COMPARED = 2**16  # pairs at a time

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Ngrams:
    hashes: Hashes
    offsets: Offsets  # document n has hashes[offsets[n] : offsets[n + 1]]


def words_of(documents: Sequence[str]) -> Ngrams:
    text = "\n".join(documents)
    hashes, starts = map(np.concatenate, zip(*_hash_slices(text), strict=True))
    document_starts = np.cumsum([0, *(len(document) + 1 for document in documents)])
    return Ngrams(hashes, np.searchsorted(starts, document_starts))


def ngrams(words: Ngrams, n: int) -> Ngrams:
    """Hash every n words in a row. A document with fewer has none."""
    count = max(0, len(words.hashes) - n + 1)
    hashes = words.hashes[:count].copy()
    for shift in range(1, n):
        hashes *= np.uint64(ODD)
        hashes += words.hashes[shift : shift + count]
    within = np.ones(count, bool)
    crossing = (words.offsets[:, None] - np.arange(1, n)).ravel()
    within[crossing[(crossing >= 0) & (crossing < count)]] = False
    lengths = np.maximum(0, np.diff(words.offsets) - n + 1)
    return Ngrams(hashes[within], np.concatenate(([0], np.cumsum(lengths))))


def _hash_slices(text: str) -> Iterator[tuple[Hashes, Offsets]]:
    """Yield the words' hashes and where they start. A hash is a polynomial in the characters."""
    (powers, inverses), start = _powers(), 0
    while start <= len(text):
        end = start + SLICE
        if end < len(text):
            end = max(text.rfind(" ", start, end), text.rfind("\n", start, end)) + 1 or end
        codes = _folding().take(np.frombuffer(f" {text[start:end]} ".encode("utf-32-le"), "<u4"))
        inside, alone = codes != 0, codes >= ALONE
        edges = np.flatnonzero((inside[1:] != inside[:-1]) | alone[1:] | alone[:-1])
        begins = inside[edges[:-1] + 1]
        first, last = edges[:-1][begins], edges[1:][begins]
        sums = np.cumsum(codes * powers[: len(codes)])
        hashes = (sums[last] - sums[first]) * inverses[first]
        hashes ^= hashes >> np.uint64(29)  # or else sums of words would collide
        yield hashes * np.uint64(ODD), first + start
        start = end


@cache
def _powers() -> tuple[Hashes, Hashes]:
    """Return the powers of ODD modulo 2**64, and of its inverse."""
    up, down = (np.full(SLICE + 2, base, np.uint64) for base in (ODD, pow(ODD, -1, 2**64)))
    return np.cumprod(up), np.cumprod(down)


@cache
def _folding() -> NDArray[np.uint32]:
    """Map each character to its lower case, or to 0 if it is not part of a word."""
    table = np.arange(0x110000, dtype=np.uint32)
    for low, high in IDEOGRAPHS:
        table[low:high] += np.uint32(ALONE)
    for code in (*range(0x3400), *range(0xFB00, 0x10000)):
        if (kind := ucd_3_2_0.category(chr(code)))[0] in "PSZ" or kind == "Cc":
            table[code] = 0
        elif kind == "Lu":
            table[code] = ord(chr(code).lower()[0])
    return table


def signatures(words: Ngrams, digests: Hashes) -> Hashes:
    """Return [documents, BANDS]. A document of under five words matches only its exact copies."""
    runs = ngrams(words, WORDS)
    short = np.diff(runs.offsets) == 0
    hashes = np.insert(runs.hashes, runs.offsets[:-1][short], digests[short])
    offsets = runs.offsets + np.concatenate(([0], np.cumsum(short)))
    minima = RMinHash.digest_matrix_from_flat_token_hashes(
        hashes, offsets.astype(np.uint64), SLOTS, SEED
    )
    return np.array(minima.to_rows(), np.uint32).astype("<u2").view("<u8")


def first_matches(
    keys: Hashes, rows: Rows, threshold: float, reference: Hashes | None = None
) -> Rows:
    """For each of those rows of `keys`, find a row that is at least that similar, or else -1.

    The match is a row of `reference`, or without one an earlier row. `keys` may be memory-mapped:
    only one column is loaded at a time.
    """
    matches = np.full(len(rows), -1)
    for band in range(keys.shape[1] if reference is None or len(reference) else 0):
        column = keys[rows, band]
        if reference is None:
            _, first, bucket = np.unique(column, return_index=True, return_inverse=True)
            others = rows[first[bucket]]
            candidates = others != rows
        else:
            values, first = np.unique(reference[:, band], return_index=True)
            bucket = np.searchsorted(values, column) % len(values)
            others, candidates = first[bucket], values[bucket] == column
        found = np.flatnonzero(candidates & (matches < 0))
        for part in np.split(found, range(COMPARED, len(found), COMPARED)):
            ours = keys[rows[part]]
            theirs = (keys if reference is None else reference)[others[part]]
            part = part[(ours.view("<u2") == theirs.view("<u2")).mean(axis=1) >= threshold]
            matches[part] = others[part]
    return matches
