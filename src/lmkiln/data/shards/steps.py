"""The text of one training step, by source and document. It is found anew from the order."""

from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from lmkiln.data.shards.format import TokenStream
from lmkiln.data.shards.order import MixtureOrder
from lmkiln.data.tokenizer.tokenizers import Tokenizer

CHUNK = 2**24  # tokens
OPENING_TOKENS = 12


class Passage(NamedTuple):
    """The part of one document that a sequence has."""

    row: int  # of the batch
    source: str
    document: int  # counted from 1, in the order of the source's shards
    offset: int  # tokens of the document before it
    opening: str  # of the document, by which it can be found among the user's files
    text: str


def passages_of(order: MixtureOrder, step: int, tokenizer: Tokenizer) -> Iterator[Passage]:
    """Yield the passages of the targets of a step, which is counted from 0."""
    rows, end = count(), tokenizer.end_of_text
    for name, numbers in order.numbers(step).items():
        own = order.orders[name]
        places = own.places(np.array(numbers, np.uint64)).tolist()
        documents = _documents_at(own.stream, places, end)
        for place, row in zip(places, rows, strict=False):
            (number, start), ids = documents[place], own.stream.read(place + 1, own.context)
            cuts = [-1, *np.flatnonzero(ids == end).tolist(), len(ids)]
            for index, (left, right) in enumerate(pairwise(cuts)):
                if text := tokenizer.decode(ids[left + 1 : right].tolist()):
                    head = own.stream.read(start + 1, OPENING_TOKENS).tolist()
                    opening = tokenizer.decode(head[: [*head, end].index(end)]) if not index else ""
                    offset = 0 if index else place - start
                    yield Passage(row, name, number + index, offset, opening, text)


def _documents_at(
    stream: TokenStream, places: Sequence[int], end: int
) -> dict[int, tuple[int, int]]:
    """Return the number and start of the document at each place, in one pass over the stream."""
    found, number, start = {}, 1, 0  # it begins a document, with end-of-text or without
    for offset in range(1, max(places, default=0) + 2, CHUNK):
        ids = stream.read(offset, CHUNK)
        starts = np.concatenate(([start], offset + np.flatnonzero(ids == end)))
        for place in (x for x in places if offset - 1 <= x < offset - 1 + CHUNK):
            index = int(np.searchsorted(starts, place, "right")) - 1
            found[place] = number + index, int(starts[index])
        number, start = number + len(starts) - 1, int(starts[-1])
    return found
