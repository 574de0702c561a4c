"""Obtaining a tokenizer: training one, or fetching GPT-2's."""

import hashlib
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from unittest import mock

import rustbpe
from tiktoken.load import data_gym_to_mergeable_bpe_ranks

from lmkiln.console import say
from lmkiln.data.config import TokenizerConfig
from lmkiln.data.corpus import read_groups, take
from lmkiln.data.tokenizer import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.files import replacing_folder

# Trained tokenizers split text as GPT-2 does, which every inference runtime can reproduce.
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
GPT2_REPOSITORY = "openai-community/gpt2"
GPT2_FILES = {
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
}
SAMPLE_BYTES = 2**28  # of training text; more changes few merges


def build_tokenizer(config: TokenizerConfig, text: Path, folder: Path) -> None:
    if config.source == "gpt2":
        tokenizer = gpt2_tokenizer()
    else:
        documents = chain.from_iterable(read_groups(text, "train"))
        tokenizer = train_tokenizer(take(documents, SAMPLE_BYTES), config.vocab_size)
    with replacing_folder(folder) as new:
        tokenizer.save(new)
    say(f"tokenizer: {tokenizer.vocab_size:,} tokens, hash {tokenizer.hash[:12]}")


def train_tokenizer(documents: Iterator[str], vocab_size: int) -> Tokenizer:
    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(documents, vocab_size - 1, pattern=GPT2_PATTERN)
    pieces = dict.fromkeys(bytes(piece) for piece, _ in trainer.get_mergeable_ranks())
    if len(pieces) + 1 < vocab_size:
        raise LmkilnError(
            f"tokenizer.vocab_size is {vocab_size:,}, but the training text yields only "
            f"{len(pieces) + 1:,} tokens. Lower it to that, or raise data.tokens."
        )
    return Tokenizer({piece: rank for rank, piece in enumerate(pieces)}, GPT2_PATTERN)


def gpt2_tokenizer() -> Tokenizer:
    merges, vocabulary = (str(_fetch(name, digest)) for name, digest in GPT2_FILES.items())
    # tiktoken would keep a second copy by path, and serve it in place of the verified file.
    with mock.patch.dict(os.environ, TIKTOKEN_CACHE_DIR=""):
        return Tokenizer(data_gym_to_mergeable_bpe_ranks(merges, vocabulary), GPT2_PATTERN)


def _fetch(name: str, digest: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import, and seldom needed

    try:
        path = Path(hf_hub_download(GPT2_REPOSITORY, name))
    except Exception as error:  # the hub's client raises its HTTP library's errors as they are
        raise LmkilnError(
            f"tokenizer.source: cannot fetch {name} of {GPT2_REPOSITORY} from the Hugging Face "
            f"hub ({error}). Without a network, use `lmkiln set tokenizer.source=train`."
        ) from None
    if hashlib.sha256(path.read_bytes()).hexdigest() != digest:
        raise LmkilnError(f"{path} is not GPT-2's {name}: its hash differs. Delete it and retry.")
    return path
