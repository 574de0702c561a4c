"""Read a source's records into one layout, and hold some out for validation."""

import json
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lmkiln.console import detail, warn
from lmkiln.data.chat.conversations import Conversation
from lmkiln.data.chat.reading import conversations_in, pairs_in, prompts_in, source_records
from lmkiln.data.chat.stored import SPLITS, VERSION, Record
from lmkiln.data.config import ConversationsConfig, RecordsConfig
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.tokenizer.template import Message
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, replacing_folder, write_versioned

DISTINCTIVE = 64  # bytes; a shorter reply, such as "Yes", is shared only with its question
COMMON = 6  # a reply next to this many different ones is a greeting, and relates no conversations
MOST_HELD_OUT, HELD_OUT_SHARE = 500, 0.1  # unless `held_out` says otherwise


class Relations:
    """Finds the conversations that share a reply, which must all be in the same split.

    Examples are a dialogue's prefixes, the branches of a tree, and one answer to two questions.
    """

    def __init__(self) -> None:
        self._count = 0
        self._owners = array("Q")  # pairs: a key, and the conversation that has it
        self._adjacent = array("Q")  # pairs: the key of a reply, and that of one next to it

    def add(self, record: Record) -> None:
        """A record with a `prompt` is related to those with the same one, and to no others."""
        if "prompt" in record:
            replies = [xxh3_64_intdigest(b" ".join(map(_said, record["prompt"])))]
        else:
            replies = list(_reply_keys(record["messages"]))
        for key in (*replies, xxh3_64_intdigest(array("Q", replies))):  # the whole always counts
            self._owners.extend((key, self._count))
        for earlier, later in pairwise(replies):
            self._adjacent.extend((earlier, later, later, earlier))
        self._count += 1

    def groups(self) -> list[int]:
        """Label each conversation with the first one that a chain of shared replies leads to."""
        adjacent = np.unique(_pairs(self._adjacent), axis=0)
        keys, neighbours = np.unique(adjacent[:, 0], return_counts=True)
        held = _pairs(self._owners)
        held = held[~np.isin(held[:, 0], keys[neighbours >= COMMON])]
        _, first, inverse = np.unique(held[:, 0], return_index=True, return_inverse=True)
        links = np.stack((held[:, 1], held[first[inverse], 1]), axis=1)
        parents = list(range(self._count))

        def root(number: int) -> int:
            while parents[number] != number:
                parents[number] = parents[parents[number]]
                number = parents[number]
            return number

        for link in links[links[:, 0] != links[:, 1]].tolist():
            low, high = sorted(map(root, link))
            parents[high] = low
        return list(map(root, range(self._count)))


def _pairs(values: "array[int]") -> NDArray[np.uint64]:
    return np.array(values, np.uint64).reshape(-1, 2)


def _said(turn: Message) -> bytes:
    calls = (json.dumps(call["function"]) for call in turn.get("tool_calls", ()))
    return "".join([*turn["content"].split(), *calls]).encode()


def _reply_keys(conversation: Conversation) -> Iterator[int]:
    """A call or a short reply is shared only with its question, and any results since that."""
    question = b""
    for before, turn in pairwise(conversation):
        question = (
            question + _said(before) if "tool" in (before["role"], turn["role"]) else _said(before)
        )
        if turn["role"] == "assistant":
            is_alone = len(reply := _said(turn)) >= DISTINCTIVE and "tool_calls" not in turn
            yield xxh3_64_intdigest(reply if is_alone else question + b" " + reply)


def prepare_conversations(
    config: ConversationsConfig, base: Path, downloads: Path, out: Path, encoding: str = "auto"
) -> None:
    """Write train.jsonl and val.jsonl, in OpenAI's layout."""
    prepare_records(config, base, downloads, out, encoding)


def prepare_records(
    config: RecordsConfig,
    base: Path,
    downloads: Path,
    out: Path,
    encoding: str = "auto",
    *,
    with_answers: bool = False,
) -> None:
    """Write a stage's splits. The records with the lowest hashes are held out, with their kin."""
    with replacing_folder(out) as new:
        if not config.is_on:
            write_versioned(new / "manifest.json", 1, {})  # as every release has it
            return
        read = source_records(config, base, downloads, tally := Tally(), encoding)
        talks = conversations_in(read, tally, config.named_columns)
        records = {
            "chat": ({"messages": messages} for messages in talks),
            "dpo": pairs_in(read, tally),
            "grpo": prompts_in(read, tally, with_answers=with_answers),
        }
        counts = _write_splits(config, records[config.section], tally, new)
        write_versioned(new / "manifest.json", VERSION, counts)
    detail(f"{config.noun}: {counts['train']:,} to train on, and {counts['val']:,} held out")
    if config.limit != "all" and (found := sum(counts.values())) < config.limit:
        warn(
            f"{config.section}.limit asks for {config.limit:,}, and {config.source} has only "
            f"{found:,}."
        )


def _write_splits(
    config: RecordsConfig, records: Iterable[Record], tally: Tally, out: Path
) -> dict[str, int]:
    hashes, relations = [], Relations()
    with (everything := out / "all.jsonl").open("w", encoding="utf-8") as file:
        for record in islice(records, None if config.limit == "all" else config.limit):
            file.write(json.dumps(record, ensure_ascii=False) + "\n")
            hashes.append(int(digest(record.get("messages", record))[:15], 16))
            relations.add(record)
    tally.show()
    groups = relations.groups()
    is_held = np.isin(groups, _held_out_groups(config, hashes, groups))
    for split, chosen in zip(SPLITS, (~is_held, is_held), strict=True):
        with everything.open("rb") as lines, (out / f"{split}.jsonl").open("wb") as target:
            target.writelines(line for line, own in zip(lines, chosen, strict=True) if own)
    everything.unlink()
    return {"train": int((~is_held).sum()), "val": int(is_held.sum())}


def _held_out_groups(config: RecordsConfig, hashes: list[int], groups: list[int]) -> list[int]:
    """Choose groups with at most `held_out` distinct records, or else the smallest group."""
    distinct, room = dict(sorted(zip(hashes, groups, strict=True))), config.held_out
    section, source = config.section, f"{config.section}.source {config.source}"
    if room == "auto":
        room = max(1, min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(distinct))))
    if len(distinct) <= room:
        raise LmkilnError(
            f"{source} has {len(distinct):,} different {config.noun}, and {section}.held_out takes "
            f"{room:,}. That leaves none to train on."
        )
    if len(sizes := Counter(distinct.values())) == 1:
        shared = "replies, as the parts of one dialogue do" if section == "chat" else "one prompt"
        raise LmkilnError(
            f"The {config.noun} of {source} all share {shared}, so none can be held out. "
            "Add others."
        )
    chosen = []
    for group, size in sizes.items():
        if size <= room:
            chosen.append(group)
            room -= size
    return chosen or [min(sizes, key=sizes.__getitem__)]
