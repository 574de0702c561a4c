"""General text for chat tuning to replay. It is kept with the model, which chat tuning reads."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lmkiln.data.config import REPLAY
from lmkiln.data.shards.format import open_stream, write_shards
from lmkiln.data.shards.order import Weights
from lmkiln.data.tokenizer.template import Tokenized
from lmkiln.data.tokenizer.tokenizers import Tokenizer, load_tokenizer
from lmkiln.files import read_versioned, write_versioned

VERSION, FOLDER, FILE = 1, "replay", "share.json"
KEPT_TOKENS = 2**22
PIECE_TOKENS = 128  # short, so that every step has some


def keep_replay(shards: Path, mix: Weights, tokenizer: Tokenizer, model: Path) -> None:
    if REPLAY in mix:
        ids = open_stream(shards / REPLAY, tokenizer.hash).read(0, KEPT_TOKENS)
        write_shards([ids], model / FOLDER, tokenizer.vocab_size, tokenizer.hash)
        share = mix[REPLAY][1] / sum(final for _, final in mix.values())
        write_versioned(model / FOLDER / FILE, VERSION, {"share": share})


def replayed(model: Path, beside_tokens: int, context: int) -> Iterator[Tokenized]:
    """Yield pieces from all over the text, enough for its share beside that many other tokens."""
    if not (folder := model / FOLDER).exists():
        return
    share, length = read_versioned(folder / FILE, VERSION)["share"], min(context, PIECE_TOKENS)
    stream = open_stream(folder, load_tokenizer(model).hash)
    count = round(beside_tokens * share / max(0.01, 1 - share) / length)
    for start in np.linspace(0, max(0, len(stream) - length - 1), count, dtype=int).tolist():
        ids = stream.read(start, length + 1).tolist()
        yield Tokenized(ids, [range(1, len(ids))])
