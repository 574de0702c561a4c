"""Read a source's conversations into one layout, and hold some out for validation."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np

from lmkiln.console import detail, warn
from lmkiln.data.chat.config import ConversationsConfig
from lmkiln.data.chat.reading import source_conversations
from lmkiln.data.chat.related import Relations
from lmkiln.data.chat.stored import SPLITS, VERSION
from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, replacing_folder, write_versioned

MOST_HELD_OUT, HELD_OUT_SHARE = 500, 0.1  # unless chat.held_out says otherwise


def prepare_conversations(
    config: ConversationsConfig, base: Path, downloads: Path, out: Path, encoding: str = "auto"
) -> None:
    """Write train.jsonl and val.jsonl, in OpenAI's layout.

    Those with the lowest hashes are held out, each with all that are related to it.
    """
    with replacing_folder(out) as new:
        if not config.is_on:
            write_versioned(new / "manifest.json", VERSION, {})
            return
        tally, limit = Tally(), None if config.limit == "all" else config.limit
        hashes, relations = [], Relations()
        read = source_conversations(config, base, downloads, tally, encoding)
        with (everything := new / "all.jsonl").open("w", encoding="utf-8") as file:
            for messages, _ in islice(read, limit):
                file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")
                hashes.append(int(digest(messages)[:15], 16))
                relations.add(messages)
        tally.show()
        groups = relations.groups()
        is_held = np.isin(groups, _held_out_groups(config, hashes, groups))
        for split, chosen in zip(SPLITS, (~is_held, is_held), strict=True):
            with everything.open("rb") as lines, (new / f"{split}.jsonl").open("wb") as target:
                target.writelines(line for line, own in zip(lines, chosen, strict=True) if own)
        everything.unlink()
        counts = {"train": int((~is_held).sum()), "val": int(is_held.sum())}
        write_versioned(new / "manifest.json", VERSION, counts)
    detail(f"conversations: {counts['train']:,} to train on, and {counts['val']:,} held out")
    if limit and len(hashes) < limit:
        warn(f"chat.limit asks for {limit:,}, and {config.source} has only {len(hashes):,}.")


def _held_out_groups(
    config: ConversationsConfig, hashes: list[int], groups: list[int]
) -> list[int]:
    """Choose groups that have `held_out` different conversations at most, or else the smallest."""
    distinct, room = dict(sorted(zip(hashes, groups, strict=True))), config.held_out
    if room == "auto":
        room = max(1, min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(distinct))))
    if len(distinct) <= room:
        raise LmkilnError(
            f"chat.source {config.source} has {len(distinct):,} different conversations, and "
            f"chat.held_out takes {room:,}. That leaves none to train on."
        )
    if len(sizes := Counter(distinct.values())) == 1:
        raise LmkilnError(
            f"The conversations of chat.source {config.source} all share replies, as the parts of "
            "one dialogue do, so none can be held out. Add others."
        )
    chosen = []
    for group, size in sizes.items():
        if size <= room:
            chosen.append(group)
            room -= size
    return chosen or [min(sizes, key=sizes.__getitem__)]
