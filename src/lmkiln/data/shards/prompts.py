"""Prompts from the validation text. They are kept with a model, for `sample.prompts: auto`."""

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from lmkiln.console import warn
from lmkiln.data.shards.format import TokenStream
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.files import read_versioned, write_versioned

VERSION = 1
FILE = "prompts.json"
COUNT, WORDS, CHARACTERS = 2, 6, 48
SEARCHED_TOKENS = 512
SENTENCE_END = re.compile(r"(?<=[^\W\d]{3}[.!?])\s+|(?<=[。\uff01\uff1f])|\n\s*\n")


def choose_prompts(streams: Sequence[TokenStream], tokenizer: Tokenizer) -> list[str]:
    """Return the first words of sentences from evenly spaced places, taking the streams in turn."""
    prompts = []
    for index in range(COUNT):
        stream = streams[index % len(streams)]
        ids = stream.read(len(stream) * index // COUNT, min(len(stream), SEARCHED_TOKENS)).tolist()
        text = "".join(
            "\n\n" if ends else tokenizer.decode(list(run))
            for ends, run in groupby(ids, lambda token: token == tokenizer.end_of_text)
        )
        cut, *whole = (piece.strip().replace("\ufffd", "") for piece in SENTENCE_END.split(text))
        long = [piece for piece in whole if len(piece) > CHARACTERS]
        prompts.append(_opening(next(filter(None, (*long, *whole, cut)), "")))
    return list(dict.fromkeys(prompts))


def _opening(sentence: str) -> str:
    """Return whole words; or, in a script without spaces, as many characters as two words have."""
    if words := re.match(rf"(\S+\s+){{0,{WORDS - 1}}}\S+(?=\s)", sentence[: CHARACTERS + 1]):
        return words[0]
    return sentence[: CHARACTERS // 4]


def write_prompts(streams: Sequence[TokenStream], tokenizer: Tokenizer, model: Path) -> None:
    write_versioned(model / FILE, VERSION, {"prompts": choose_prompts(streams, tokenizer)})


def read_prompts(model: Path) -> list[str]:
    if (model / FILE).exists():
        return list(read_versioned(model / FILE, VERSION)["prompts"])
    warn(
        "This model was stored without prompts, so its sample starts a new document. Set "
        "sample.prompts to give your own."
    )
    return [""]
