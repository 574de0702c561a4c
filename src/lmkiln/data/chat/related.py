"""Which conversations share a reply, so that one cannot be held out while another is trained on.

Such are a dialogue's prefixes or windows, the branches of a tree, and one answer to two questions.
"""

from array import array
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lmkiln.data.chat.layouts import Conversation

DISTINCTIVE = 64  # bytes; a shorter reply, such as "Yes", is shared only with its question
STOCK = 6  # a reply next to this many different ones is a greeting or the like, and relates none


class Relations:
    def __init__(self) -> None:
        self._count = 0
        self._held = array("Q")  # pairs: a key, and the conversation that has it
        self._adjacent = array("Q")  # pairs: the key of a reply, and that of one next to it

    def add(self, conversation: Conversation) -> None:
        replies = list(_reply_keys(conversation))
        for key in (*replies, xxh3_64_intdigest(array("Q", replies))):  # the whole is never stock
            self._held.extend((key, self._count))
        for earlier, later in pairwise(replies):
            self._adjacent.extend((earlier, later, later, earlier))
        self._count += 1

    def groups(self) -> list[int]:
        """Label each conversation with the first of those that any chain of replies leads to."""
        keys, neighbours = np.unique(
            np.unique(_pairs(self._adjacent), axis=0)[:, 0], return_counts=True
        )
        held = _pairs(self._held)
        held = held[~np.isin(held[:, 0], keys[neighbours >= STOCK])]
        _, first, inverse = np.unique(held[:, 0], return_index=True, return_inverse=True)
        links = np.stack((held[:, 1], held[first[inverse], 1]), axis=1)
        parents = list(range(self._count))

        def root(number: int) -> int:
            while parents[number] != number:
                parents[number] = parents[parents[number]]
                number = parents[number]
            return number

        for link in links[links[:, 0] != links[:, 1]].tolist():
            low, high = sorted(map(root, link))
            parents[high] = low
        return list(map(root, range(self._count)))


def _pairs(values: "array[int]") -> NDArray[np.uint64]:
    return np.array(values, np.uint64).reshape(-1, 2)


def _reply_keys(conversation: Conversation) -> Iterator[int]:
    texts = ("".join(turn["content"].split()).encode() for turn in conversation)
    for turn, (question, reply) in zip(conversation[1:], pairwise(texts), strict=True):
        if turn["role"] == "assistant":
            yield xxh3_64_intdigest(reply if len(reply) >= DISTINCTIVE else question + b" " + reply)
