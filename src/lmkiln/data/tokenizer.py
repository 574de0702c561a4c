"""A byte-level BPE tokenizer, run by tiktoken and identified by the hash of its definition."""

import base64
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
import tiktoken
from numpy.typing import NDArray

from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, write_text, write_versioned

VERSION = 1
RANKS_FILE = "tokenizer.tiktoken"
INFO_FILE = "tokenizer_info.json"


class Tokenizer:
    """The ids are the ranks, then end-of-text. No text encodes to that, not even its name."""

    def __init__(self, ranks: dict[bytes, int], pattern: str) -> None:
        self.pattern = pattern
        self.pieces = sorted(ranks, key=ranks.__getitem__)
        self.end_of_text = len(ranks)
        self.vocab_size = len(ranks) + 1
        self._listing = "".join(
            f"{base64.b64encode(piece).decode()} {ranks[piece]}\n" for piece in self.pieces
        )
        self.hash = hashlib.sha256(f"{pattern}\n{self._listing}".encode()).hexdigest()
        self._encoding = tiktoken.Encoding(
            self.hash, pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
        )

    def encode(self, text: str) -> list[int]:
        return self._encoding.encode_ordinary(text)

    def encode_document(self, text: str) -> NDArray[np.uint32]:
        """End-of-text, then the text. It releases the GIL, so threads run it in parallel."""
        ids = self._encoding.encode_to_numpy(text, disallowed_special=())
        return np.concatenate((np.array([self.end_of_text], np.uint32), ids))

    def decode(self, ids: Iterable[int]) -> str:
        return self._encoding.decode([i for i in ids if i != self.end_of_text])

    def byte_lengths(self) -> NDArray[np.int64]:
        """How many bytes of text each id stands for."""
        return np.array([*map(len, self.pieces), 0], np.int64)

    def save(self, folder: Path) -> None:
        write_text(folder / RANKS_FILE, self._listing)
        info = {
            "pattern": self.pattern,
            "vocab_size": self.vocab_size,
            "end_of_text": self.end_of_text,
            "hash": self.hash,
        }
        write_versioned(folder / INFO_FILE, VERSION, info)

    @classmethod
    def load(cls, folder: Path) -> Self:
        info, path = read_versioned(folder / INFO_FILE, VERSION), folder / RANKS_FILE
        listing = path.read_bytes() if path.exists() else b""
        if hashlib.sha256(f"{info['pattern']}\n".encode() + listing).hexdigest() != info["hash"]:
            raise LmkilnError(f"{path} is missing or damaged: {INFO_FILE} records another hash.")
        lines = map(bytes.split, listing.splitlines())
        return cls({base64.b64decode(piece): int(rank) for piece, rank in lines}, info["pattern"])
