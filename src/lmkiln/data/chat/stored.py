"""Read the conversations that their stage stored: a JSON Lines file a split, and a manifest."""

import json
from collections.abc import Iterator
from pathlib import Path

from lmkiln.data.chat.layouts import Conversation
from lmkiln.files import read_versioned

VERSION = 1
SPLITS = ("train", "val")


def count_conversations(folder: Path, split: str) -> int:
    return int(read_versioned(folder / "manifest.json", VERSION).get(split, 0))


def read_conversations(folder: Path, split: str) -> Iterator[Conversation]:
    if count_conversations(folder, split):
        with (folder / f"{split}.jsonl").open("rb") as file:
            yield from (json.loads(line)["messages"] for line in file)
