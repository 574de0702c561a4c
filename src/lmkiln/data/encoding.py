"""From a split's text to its shards."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lmkiln.console import count, progress, say, warn
from lmkiln.data.corpus import Split, count_documents, read_groups
from lmkiln.data.shards import Ids, write_shards
from lmkiln.data.tokenizer import Tokenizer


def tokenize(
    text: Path, split: Split, tokenizer: Tokenizer, folder: Path, limit: int | None = None
) -> None:
    """Write the split's documents in order, stopping at `limit` tokens."""
    pieces = _encode(text, split, tokenizer, limit)
    tokens = write_shards(pieces, folder, tokenizer.vocab_size, tokenizer.hash)
    say(f"{split}: {tokens:,} tokens in {folder}")
    if limit is not None and tokens < limit:
        warn(f"data.tokens asks for {count(limit)}, and the text has only {count(tokens)}.")


def _encode(text: Path, split: Split, tokenizer: Tokenizer, limit: int | None) -> Iterator[Ids]:
    total, documents, tokens = count_documents(text, split), 0, 0
    with ThreadPoolExecutor() as pool, progress(f"tokenize {split}", total) as report:
        for group in read_groups(text, split):
            for ids in pool.map(tokenizer.encode_document, group):
                if limit is not None and tokens + len(ids) >= limit:
                    yield ids[: limit - tokens]
                    report(total, f"{count(limit)} tokens")
                    return
                yield ids
                tokens += len(ids)
            documents += len(group)
            report(documents, f"{count(tokens)} tokens")
