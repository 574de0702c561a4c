"""Records as a stage stores them: train.jsonl, val.jsonl and manifest.json."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmkiln.files import read_versioned

VERSION = 2  # it added tools, reasoning and weights to conversations
SPLITS = ("train", "val")
Record = dict[str, Any]


def count_records(folder: Path, split: str) -> int:
    return int(read_versioned(folder / "manifest.json", VERSION).get(split, 0))


def read_split(folder: Path, split: str) -> Iterator[Record]:
    if count_records(folder, split):
        with (folder / f"{split}.jsonl").open("rb") as file:
            yield from map(json.loads, file)
