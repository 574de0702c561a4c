"""Data that is tokens already: llm.c's shards, or nanoGPT's train.bin and val.bin."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from lmkiln.console import detail, progress, say, warn
from lmkiln.data.config import SourceConfig
from lmkiln.data.corpus.local import HEADERLESS
from lmkiln.data.shards.format import FORMATS, Ids, open_shard, write_shards
from lmkiln.errors import LmkilnError

UNKNOWN_TOKENIZER = "unknown"


def import_shards(
    files: Mapping[str, Callable[[], Path]], config: SourceConfig, folder: Path
) -> dict[str, Any]:
    """Copy as many tokens as are wanted. A file is fetched only once it is needed.

    Files with `val` in their name are validation. If there is none, the first tokens are.
    """
    train_names, val_names, test_names = _by_split(files)
    if test_names:
        say(f"{config.source}: the test split is left out: {', '.join(test_names[:5])}")
    opened = (_open(files[name](), name) for name in train_names)
    leftover: list[Ids] = []
    val_source = (_open(files[name](), name) for name in val_names) if val_names else opened
    wanted = config.held_out_tokens()
    if config.val_tokens == "auto" and len(train_names) == 1 and not val_names:
        wanted = config.held_out_tokens(len(_open(files[train_names[0]](), train_names[0])))
    val = list(_first(val_source, wanted, [] if val_names else leftover))
    if not val:
        raise LmkilnError(f"data.source {config.source} holds no validation tokens.")
    width = 256 ** max(ids.itemsize for ids in val)

    def same_width(shards: Iterator[Ids]) -> Iterator[Ids]:
        for ids in shards:
            if ids.itemsize != val[0].itemsize:
                raise LmkilnError(f"{config.source} mixes shards of 16 and 32 bits. Keep one kind.")
            yield ids

    limit = None if config.tokens == "all" else config.tokens
    with progress("shards", limit or 1, show=bool(limit)) as report:
        train = _first(same_width(chain(leftover, opened)), limit, [], report)
        tokens = {
            "val": write_shards(val, folder / "val", width, UNKNOWN_TOKENIZER),
            "train": write_shards(train, folder / "train", width, UNKNOWN_TOKENIZER),
        }
    if not tokens["train"] or tokens["val"] < 2:
        raise LmkilnError(
            f"{config.source} gives {tokens['train']:,} training and {tokens['val']:,} validation "
            "tokens. Add shards, or lower data.val_tokens."
        )
    if tokens["val"] < wanted and config.val_tokens != "auto":
        warn(f"data.val_tokens is {wanted:,}, and the shards have {tokens['val']:,}.")
    detail(f"{config.source}: {tokens['train']:,} training and {tokens['val']:,} validation tokens")
    return {"kind": "tokens", **{split: {"tokens": n} for split, n in tokens.items()}}


def stored_tokens(files: Mapping[str, Path], config: SourceConfig) -> int:
    """Count the tokens that these files leave for training."""
    train_names, val_names, _ = _by_split(files)
    tokens = sum(len(_open(files[name], name)) for name in train_names)
    return tokens - (0 if val_names else config.held_out_tokens(tokens))


def _by_split(names: Collection[str]) -> tuple[list[str], list[str], list[str]]:
    """Return the names for training, those for validation, and those of a test split."""
    val, test = (
        [name for name in names if re.search(f"(?<![a-z]){word}(?![a-z])", name.lower())]
        for word in ("val(id(ation)?)?", "test")
    )
    others = [name for name in names if name not in val]
    train = [name for name in others if name not in test] or others
    return train, val, [name for name in others if name not in train]


def _open(path: Path, name: str) -> Ids:
    start = tuple(np.fromfile(path, "<i4", count=2).tolist())
    if start in FORMATS or PurePosixPath(name).name.lower() not in HEADERLESS:
        return open_shard(path, name)
    if (n_bytes := path.stat().st_size) % 2 or not n_bytes:
        raise LmkilnError(f"{name} is damaged: {n_bytes:,} bytes are not a run of 16-bit tokens.")
    return np.asarray(np.memmap(path, "<u2", "r"))


def _first(
    shards: Iterator[Ids],
    limit: int | None,
    leftover: list[Ids],
    report: Callable[[int], object] = int,
) -> Iterator[Ids]:
    """Yield the first `limit` tokens. The rest of the shard where they end goes to `leftover`."""
    taken = 0
    for ids in shards:
        wanted = len(ids) if limit is None else limit - taken
        yield ids[:wanted]
        taken += len(ids[:wanted])
        report(taken)
        if taken == limit:
            leftover.append(ids[wanted:])
            return
