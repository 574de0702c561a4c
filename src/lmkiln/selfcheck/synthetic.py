"""A tokenizer and shards made from nothing, with enough structure for the loss to fall."""

from itertools import chain, islice, product
from pathlib import Path

import numpy as np

from lmkiln.data.shards.format import write_shards
from lmkiln.data.tokenizer.tokenizers import BpeTokenizer
from lmkiln.workspace import paths


def write_synthetic_data(
    root: Path, vocab_size: int, train_tokens: int, val_tokens: int, *, document_tokens: int = 0
) -> None:
    """Write a tokenizer, and training and validation shards, where a workspace has them.

    Ids follow Zipf's law, and every second one is a fixed function of the one before. With
    `document_tokens`, end-of-text tokens cut them into documents of that mean length.
    """
    pieces = chain.from_iterable(map(bytes, product(range(256), repeat=n)) for n in (1, 2, 3))
    ranks = {piece: rank for rank, piece in enumerate(islice(pieces, vocab_size - 1))}
    tokenizer = BpeTokenizer(ranks, pattern=r"(?s).{1,16}")
    tokenizer.save(root / paths.TOKENIZER)
    generator = np.random.default_rng(0)
    for folder, length in ((paths.TRAIN_SHARDS, train_tokens), (paths.VAL_SHARDS, val_tokens)):
        ids = generator.zipf(1.3, length + length % 2) % vocab_size
        ids[1::2] = (7 * ids[::2] + 3) % vocab_size
        if document_tokens:
            ids[generator.random(len(ids)) < 1 / document_tokens] = tokenizer.end_of_text
        text = tokenizer.decode_bytes([i for i in ids[1:length].tolist() if i < len(ranks)])
        write_shards(
            [ids[:length]], root / folder, vocab_size, tokenizer.hash, text_bytes=len(text)
        )
