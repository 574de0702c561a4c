"""Read a source's conversations into one layout, and hold some out for validation."""

import json
from itertools import islice
from pathlib import Path

import numpy as np

from lmkiln.console import detail, warn
from lmkiln.data.chat.config import ConversationsConfig
from lmkiln.data.chat.reading import source_conversations
from lmkiln.data.chat.stored import SPLITS, VERSION
from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, replacing_folder, write_versioned

MOST_HELD_OUT, HELD_OUT_SHARE = 500, 0.1  # unless chat.held_out says otherwise


def prepare_conversations(
    config: ConversationsConfig, base: Path, downloads: Path, out: Path
) -> None:
    """Write train.jsonl and val.jsonl, in OpenAI's layout.

    Those with the lowest hashes are held out, so a conversation's copies are never on both sides.
    """
    with replacing_folder(out) as new:
        if not config.is_on:
            write_versioned(new / "manifest.json", VERSION, {})
            return
        tally, limit = Tally(), None if config.limit == "all" else config.limit
        hashes = []
        with (everything := new / "all.jsonl").open("w", encoding="utf-8") as file:
            for messages, _ in islice(source_conversations(config, base, downloads, tally), limit):
                file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")
                hashes.append(int(digest(messages)[:15], 16))
        tally.show()
        is_held = np.array(hashes) <= _highest_held_out(config, hashes)
        for split, chosen in zip(SPLITS, (~is_held, is_held), strict=True):
            with everything.open("rb") as lines, (new / f"{split}.jsonl").open("wb") as target:
                target.writelines(line for line, own in zip(lines, chosen, strict=True) if own)
        everything.unlink()
        counts = {"train": int((~is_held).sum()), "val": int(is_held.sum())}
        write_versioned(new / "manifest.json", VERSION, counts)
    detail(f"conversations: {counts['train']:,} to train on, and {counts['val']:,} held out")
    if limit and len(hashes) < limit:
        warn(f"chat.limit asks for {limit:,}, and {config.source} has only {len(hashes):,}.")


def _highest_held_out(config: ConversationsConfig, hashes: list[int]) -> int:
    distinct, count = sorted(set(hashes)), config.held_out
    if count == "auto":
        count = max(1, min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(distinct))))
    if len(distinct) <= count:
        raise LmkilnError(
            f"chat.source {config.source} has {len(distinct):,} different conversations, and "
            f"chat.held_out takes {count:,}. That leaves none to train on."
        )
    return distinct[count - 1]
