"""Encode many documents at once: with gigatoken if it agrees with tiktoken, or else on threads."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from lmkiln.console import warn
from lmkiln.data.tokenizer.tokenizers import (
    PATTERN_NAMES,
    BpeTokenizer,
    Encoded,
    Tokenizer,
    safe_pieces,
)

AWKWARD = "It's  <|endoftext|> naïve हिन्दी 日本語 🙂\r\n\n   1234567 we'LL\t\xa0_end "
CHECKED_CHARACTERS = 20_000  # of each group
CACHE_BYTES = 2**31  # of text, after which its cache of words is cleared

EncodePieces = Callable[[list[str]], list[Encoded]]


def gigatoken_encoder(tokenizer: BpeTokenizer) -> EncodePieces:
    import gigatoken

    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
        tokenizer.save(Path(folder))
        # With no special tokens, a literal <|endoftext|> stays text.
        pattern = PATTERN_NAMES[tokenizer.setting["pattern"]]
        backend = gigatoken.Tokenizer.from_tiktoken(Path(folder, tokenizer.file), pattern, {})

    def encode(pieces: list[str]) -> list[Encoded]:
        layout = backend.encode_batch(pieces).layout  # all the ids, and where each piece starts
        ends = np.asarray(layout.offsets)
        return np.split(np.asarray(layout.content.data)[: ends[-1]], ends[1:-1])

    return encode


class GroupEncoder:
    """The ids never depend on the number of threads, or on which encoder was used."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        make_fast: Callable[[BpeTokenizer], EncodePieces] = gigatoken_encoder,
    ) -> None:
        self.tokenizer, self.make_fast = tokenizer, make_fast
        self.use_fast = tokenizer.setting.get("pattern") in PATTERN_NAMES
        self.fast: EncodePieces | None = None
        self.cached = 0

    def __call__(self, documents: list[str]) -> Encoded:
        """Encode the documents end to end, each after an end-of-text."""
        if self.use_fast:
            try:
                return self._quickly(documents)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a panic in Rust is not an Exception
                warn(f"gigatoken is turned off ({error}). Going on with tiktoken, which is slower.")
                self.use_fast = False
        with ThreadPoolExecutor() as pool:
            return np.concatenate(list(pool.map(self.tokenizer.encode_document, documents)))

    def _quickly(self, documents: list[str]) -> Encoded:
        assert isinstance(self.tokenizer, BpeTokenizer)
        if self.fast is None or self.cached > CACHE_BYTES:
            self.fast, self.cached = self.make_fast(self.tokenizer), 0
        cut = [list(safe_pieces(document)) for document in documents]
        pieces = [piece for document in cut for piece in document]
        self.cached += sum(map(len, pieces))
        sample = [AWKWARD, documents[len(documents) // 2][:CHECKED_CHARACTERS]]
        encoded = iter(self.fast(sample + pieces))
        for text in sample:
            if not np.array_equal(next(encoded), self.tokenizer.encode_piece(text)):
                raise ValueError(f"its ids differ from tiktoken's for {text[:30]!r}")
        start, parts = self.tokenizer.document_start, []
        for document in cut:
            parts += [start, *(next(encoded) for _ in document)]
        return np.concatenate(parts)
