"""What a post-training job reads: its starting model, and its records as tokens."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch

from lmkiln.console import progress, say, warn
from lmkiln.data.chat.stored import SPLITS, Record, count_records, read_split
from lmkiln.data.shards.packed import Packing, write_rows
from lmkiln.data.tokenizer.chatml import with_chatml, with_source, with_tools
from lmkiln.data.tokenizer.template import ChatTemplate, Message, Tokenized, uses_tools
from lmkiln.data.tokenizer.tokenizers import CHAT_TOKENS, Tokenizer, load_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.model.adapters import Weights, look_alikes, with_tokens
from lmkiln.model.shape import Shape
from lmkiln.model.store import frozen_model, mapped_weights, read_own_shape, save_changes

T = TypeVar("T")
LEARNT = 2.0  # nats by which a model that knows its end of turn prefers it to an unused token
TURNS = ("messages", "prompt", "chosen", "rejected")  # the fields of a record that have any


def write_start(
    previous: Path, records: Path, out: Path, *, is_published: bool
) -> tuple[Shape, Tokenizer, bool]:
    """Write the previous model with a template for the records. Says if it has new tokens.

    Tokens that never occurred in training start as copies of end-of-text. A model with no template
    gets ChatML, unless the records are plain text to continue.
    """
    tokenizer, shape = load_tokenizer(previous), read_own_shape(previous, trust_code=False)
    has_tools, is_text, weights, new = False, True, mapped_weights(previous), list[int]()
    for record in (record for split in SPLITS for record in read_split(records, split)):
        has_tools = has_tools or any(uses_tools(record.get(key, ())) for key in TURNS)
        is_text &= record.get("is_text", False)
    if source := tokenizer.special.chat_template:
        if is_published and not shape.is_custom:  # a base model may ship a template
            new = _unlearnt_tokens(previous, shape, weights, tokenizer)
        tokenizer = with_source(tokenizer, with_tools(source) if has_tools else source)
    elif not is_text:
        tokenizer = with_chatml(tokenizer)
        new = [tokenizer.special_ids[name] for name in CHAT_TOKENS]
    shape, tables = with_tokens(shape, weights, tokenizer.vocab_size, new, tokenizer.end_of_text)
    save_changes(shape, tables, previous, tokenizer.hash, out)
    tokenizer.save(out)
    return shape, tokenizer, bool(new)


def _unlearnt_tokens(
    folder: Path, shape: Shape, weights: Weights, tokenizer: Tokenizer
) -> list[int]:
    """Return the template's tokens that the model has not learnt, if its end of turn is one.

    A row that resembles unused ones is not proof: SmolLM2-Instruct's does. So the model is asked.
    """
    talk = [Message(role="user", content="Hi"), Message(role="assistant", content="Hello!")]
    whole = ChatTemplate(tokenizer).tokenize(talk)
    *ids, end = whole.ids[: whole.replies[0].stop]
    special = {*whole.ids} & {*tokenizer.special_ids.values()}
    special -= {tokenizer.end_of_text, *tokenizer.begin}
    if end not in special or not (others := look_alikes(shape, weights, end)):
        return []
    model = frozen_model(folder, torch.bfloat16, torch.device("cpu"))
    logits = model.logits(model(torch.tensor([ids[-model.shape.context :]]))[0, -1])
    if logits[end] > logits[others].median() + LEARNT:
        return []
    say("The model has not learnt its template's tokens, so they are taught as new ones.")
    return [token for token in sorted(special) if look_alikes(shape, weights, token)]


def _template(tokenizer: Tokenizer) -> ChatTemplate:
    """Without a template of the model's, a reply continues its prompt up to end-of-text."""
    end = next(name for name, n in tokenizer.special_ids.items() if n == tokenizer.end_of_text)
    plain = "{{ bos_token }}" * len(tokenizer.begin) + "{% for x in messages %}{{ x.content }}"
    plain += "{{ " + json.dumps(end) + " if x.role == 'assistant' }}{% endfor %}"
    return ChatTemplate(with_source(tokenizer, tokenizer.special.chat_template or plain))


def _converted(folder: Path, split: str, convert: Callable[[Record], T]) -> Iterator[T]:
    total = count_records(folder, split)
    with progress(f"tokenize {folder.name}", total, show=total > 10_000) as report:
        for number, record in enumerate(read_split(folder, split), start=1):
            try:
                yield convert(record)
            except LmkilnError as error:
                start = (record.get("messages") or record["prompt"])[0]["content"][:60]
                where = f"{folder / split}.jsonl, line {number}, which begins {start!r}"
                raise LmkilnError(f"{where}: {error}") from None
            report(number)


def _require_some(kept: int, records: Path, split: str, context: int) -> None:
    if not kept:
        raise LmkilnError(
            f"No reply in the {count_records(records, split):,} {split} {records.name} starts "
            f"within model.context ({context:,} tokens). Raise model.context, or use shorter "
            "prompts."
        )


def _tell(what: str, total: int, cut: int, dropped: int, context: int, unreasoned: int = 0) -> None:
    lost = f" {dropped:,} of them have no room for a reply, and are left out." * bool(dropped)
    (warn if cut else say)(
        f"{cut:,} of {total:,} {what} are cut at the context of {context:,} tokens.{lost}"
    )
    if unreasoned:
        warn(
            f"The model's chat template drops the reasoning of some reply in {unreasoned:,} "
            "conversations, so that reasoning is not learnt."
        )


def write_conversations(
    records: Path, shape: Shape, tokenizer: Tokenizer, out: Path
) -> tuple[Packing, dict[str, int]]:
    """Write each split's rows to a folder of its name. Returns counts of them."""
    template, context, found = ChatTemplate(tokenizer), shape.context, []
    for split in SPLITS:
        tokenized = _converted(records, split, lambda x: template.tokenize(x["messages"]))
        found.append(write_rows(tokenized, out / split, context, packed=shape.traits.packs))
        _require_some(found[-1].rows, records, split, context)
    train, val = found
    cut, dropped = train.cut + val.cut, train.dropped + val.dropped
    total, unreasoned = train.conversations + val.conversations, train.unreasoned + val.unreasoned
    _tell("conversations", total, cut, dropped, context, unreasoned)
    say(
        f"{train.tokens:,} tokens fill {train.tokens / (train.rows * context):.0%} of "
        f"{train.rows:,} rows, and {train.scored:,} are the assistant's."
    )
    counts = {"conversations": train.conversations, "val_conversations": val.conversations}
    return train, {"val_tokens": val.scored, **counts, "cut": cut, "dropped": dropped}


def write_preferences(
    records: Path, shape: Shape, tokenizer: Tokenizer, out: Path
) -> tuple[Packing, dict[str, int]]:
    """Likewise for pairs, with a row for each reply. The context must leave them different."""
    template, room, found, counts = (
        _template(tokenizer),
        shape.context + 1,
        [],
        {"cut": 0, "dropped": 0},
    )

    def tokenized(record: Record) -> list[Tokenized]:
        pair = [template.tokenize(record["prompt"] + record[key]) for key in ("chosen", "rejected")]
        is_lost = pair[0].ids[:room] == pair[1].ids[:room]
        is_lost |= not all(x.replies and x.replies[0].start < room for x in pair)
        counts["cut"] += is_lost or any(x.replies[-1].stop > room for x in pair)
        counts["dropped"] += is_lost
        return [] if is_lost else pair

    for split in SPLITS:
        replies = (x for pair in _converted(records, split, tokenized) for x in pair)
        marks = shape.traits.packs
        found.append(write_rows(replies, out / split, shape.context, packed=marks, alone=True))
        _require_some(found[-1].rows, records, split, shape.context)
    train, val = found
    total = (train.rows + val.rows) // 2 + counts["dropped"]
    _tell(
        "pairs",
        total,
        counts["cut"],
        counts["dropped"],
        shape.context,
        train.unreasoned + val.unreasoned,
    )
    return train, {"pairs": train.rows // 2, "val_pairs": val.rows // 2, **counts}


def write_prompts(
    records: Path, shape: Shape, tokenizer: Tokenizer, out: Path, max_tokens: int
) -> tuple[Packing, dict[str, int]]:
    """Likewise for prompts: a file for each split, with each prompt's ids and record on a line."""
    template, found = _template(tokenizer), [Packing(), Packing()]
    for split, own in zip(SPLITS, found, strict=True):
        made = _converted(records, split, lambda x: (template.prompt(x["prompt"]), x["record"]))
        with (out / split).open("w", encoding="utf-8") as file:
            for ids, record in made:
                own.cut += len(ids) + max_tokens > shape.context
                if len(ids) < shape.context:
                    file.write(json.dumps({"ids": ids, "record": record}) + "\n")
                    own.rows, own.tokens = own.rows + 1, own.tokens + len(ids)
                else:
                    own.dropped += 1
        _require_some(own.rows, records, split, shape.context)
    train, val = found
    cut, dropped = train.cut + val.cut, train.dropped + val.dropped
    if cut:
        lost = f" {dropped:,} of them leave none, and are left out." * bool(dropped)
        warn(f"{cut:,} prompts leave less of the context than grpo.max_tokens.{lost}")
    return train, {"prompts": train.rows, "val_prompts": val.rows, "dropped": dropped}
