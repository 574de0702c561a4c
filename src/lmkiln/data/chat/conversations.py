"""Conversations as lists of messages: from OpenAI's, ShareGPT's or Alpaca's layout, or as stored.

A field that changes what a record means is either honoured or refused by name.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmkiln.data.tokenizer.template import Message
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned

Conversation = list[Message]
Fields = dict[str, Any]  # by names in lower case

TURN_LISTS = ("messages", "conversations", "conversation")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
}
LAYOUTS = (
    "`messages` of role and content, `conversations` of from and value, or `instruction` and "
    "`output`"
)
RECORD_FLAGS = ("label", "kto_tag", "train", "training", "weight")
TURN_FLAGS = ("train", "training", "loss", "loss_mask", "label", "weight")
REJECTED = ("rejected", "rejected_response", "rejected_messages")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
UNSUPPORTED_IN_RECORD = ("tools", "functions", *MEDIA)
UNSUPPORTED_IN_TURN = (
    *("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking"),
    *("train_detail", "training_detail", "mask", "masked", *MEDIA),
)
VERSION = 1
SPLITS = ("train", "val")


class Malformed(ValueError):
    """What is wrong with a record. The caller adds its place in the file."""


def _is_unwanted(fields: Fields, reply: str) -> bool:
    """Return whether a record is marked as one not to learn from. `reply` is its last reply."""
    _refuse_unsupported(fields, UNSUPPORTED_IN_RECORD, "the record")
    if any(_flag(fields.get(key)) is False for key in RECORD_FLAGS):
        return True
    if _flag(fields.get("weight")) not in (None, 1):
        raise Malformed("the record has a weight, and lmkiln scores every reply alike")
    for key in RECORD_FLAGS:
        if (value := _flag(fields.get(key))) in (0, -1):
            raise Malformed(
                f"{key} is {value:g}, which may mark a bad reply. If it does, write false, and the "
                "record is skipped. If not, rename the field"
            )
    if _flag(chosen := fields.get("chosen")) is False:
        return True
    if _flag(chosen) not in (None, True):
        if _last_reply(chosen, "chosen") != reply.strip():
            raise Malformed(
                "chosen is not the last reply, and lmkiln does not tune on preferences. End the "
                "conversation with it"
            )
        return False
    rejected = {key: fields[key] for key in REJECTED if _flag(fields.get(key))}
    return any(
        _flag(x) is True or _last_reply(x, key) == reply.strip() for key, x in rejected.items()
    )


def _require_plain_turn(fields: Fields, is_reply: bool, what: str) -> None:
    """Refuse a turn that holds more than text, or that asks for a loss mask of its own."""
    _refuse_unsupported(fields, UNSUPPORTED_IN_TURN, what)
    for key in TURN_FLAGS:
        value = _flag(fields.get(key))
        is_class = key == "label" and not isinstance(value, int | float)
        if value not in (None, is_reply) and not is_class and (key, value) != ("weight", 1):
            raise Malformed(
                f"{what} has a {key} field of {str(fields[key]).lower()[:20]}, and lmkiln scores "
                "every reply alike, and nothing else. Remove the turn, or the field"
            )


def _refuse_unsupported(fields: Fields, keys: tuple[str, ...], what: str) -> None:
    if key := next((key for key in keys if _flag(fields.get(key))), None):
        raise Malformed(
            f"{what} has {key}, which lmkiln does not tune on. Remove that field, or put its text "
            "in the content"
        )


def _flag(value: Any) -> Any:
    """Read a value that a table may have stored as text. An empty value gives None."""
    spelt = {"true": True, "false": False, "0": 0, "1": 1, "-1": -1, "0.0": 0, "1.0": 1}
    if isinstance(value, str):
        word = value.strip().lower()
        return None if word in ("", "[]", "null") else spelt.get(word, value)
    return None if value != value or value in ([], {}) else value


def _last_reply(value: Any, key: str) -> str:
    """Return the reply of a field that is text, a turn, or a list of either."""
    value = value[-1] if isinstance(value, list) else value
    value = value.get("content", value.get("value")) if isinstance(value, dict) else value
    if not isinstance(value, str):
        raise Malformed(f"{key} should be a reply, a turn or a list of turns")
    return value.strip()


def is_conversation(record: dict[str, Any]) -> bool:
    return bool(_lower(record).keys() & {*TURN_LISTS, "instruction"})


def conversation_of(record: Any, where: str) -> Conversation | None:
    """Convert a record, or return None if it is marked as one not to learn from.

    Turns after the assistant's last reply are left out, since they add nothing to the loss.
    """
    record = {"messages": record} if isinstance(record, list) else record
    fields = _lower(record) if isinstance(record, dict) else {}
    try:
        messages = _messages(fields)
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        if _is_unwanted(fields, messages[replies[-1]]["content"] if replies else ""):
            return None
        if not replies:
            raise Malformed("no turn is the assistant's")
        if not replies[0]:
            raise Malformed("the assistant speaks first, with nothing to answer")
    except Malformed as fault:
        raise LmkilnError(f"{where}: {fault}.") from None
    return messages[: replies[-1] + 1]


def _messages(fields: dict[str, Any]) -> Conversation:
    if key := next((key for key in TURN_LISTS if fields.get(key) is not None), None):
        if not isinstance(fields[key], list):
            raise Malformed(f"{key} should be a list of turns")
        turns = [_turn(turn, number) for number, turn in enumerate(fields[key], start=1)]
    elif "instruction" in fields:
        turns = _alpaca(fields)
    else:
        raise Malformed(f"a conversation should have {LAYOUTS}")
    if fields.get("system") and turns[:1] and turns[0]["role"] != "system":
        turns.insert(0, Message(role="system", content=_text(fields["system"], "system")))
    return turns


def _turn(turn: Any, number: int) -> Message:
    fields = _lower(turn) if isinstance(turn, dict) else {}
    if not isinstance(speaker := fields.get("role") or fields.get("from"), str):
        raise Malformed(f"turn {number} should have role and content, or from and value")
    if (role := ROLES.get(speaker.strip().lower())) is None:
        raise Malformed(
            f"turn {number} has the role {speaker[:40]!r}, and lmkiln tunes on system, user and "
            "assistant"
        )
    _require_plain_turn(fields, role == "assistant", f"turn {number}")
    content = fields["value"] if fields.get("value") is not None else fields.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "".join(_text(part.get("text"), f"a part of turn {number}") for part in content)
    return Message(role=role, content=_text(content, f"turn {number}"))


def _alpaca(fields: dict[str, Any]) -> Conversation:
    """A blank line joins the instruction and its input. `history` has earlier pairs of turns."""
    given = fields.get("input") or fields.get("context") or ""
    question = _text(fields["instruction"], "instruction")
    question += f"\n\n{given}" if _text(given, "input").strip() else ""
    answer = _text(fields.get("output", fields.get("response")), "output")
    history = fields.get("history") or []
    if not (isinstance(history, list) and all(type(x) is list and len(x) == 2 for x in history)):
        raise Malformed("history should be a list of pairs: a question and its answer")
    return [
        Message(role=role, content=_text(text, "history"))
        for pair in (*history, (question, answer))
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _text(value: Any, what: str) -> str:
    if value is None:
        raise Malformed(f"{what} has no text")
    if not isinstance(value, str):
        raise Malformed(f"{what} is {repr(value)[:40]}, and should be text in quotes")
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # lone surrogates


def _lower(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}


def count_conversations(folder: Path, split: str) -> int:
    return int(read_versioned(folder / "manifest.json", VERSION).get(split, 0))


def read_conversations(folder: Path, split: str) -> Iterator[Conversation]:
    if count_conversations(folder, split):
        with (folder / f"{split}.jsonl").open("rb") as file:
            yield from (json.loads(line)["messages"] for line in file)
