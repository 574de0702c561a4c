"""Conversations as lists of messages: from the layouts that people have them in, or as stored.

A field that changes what a record means is either honoured or refused by name.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmkiln.data.chat.fields import Fields, Malformed, first_of, flag, lowered, parsed, text_of
from lmkiln.data.chat.stored import read_split
from lmkiln.data.chat.turns import MEDIA, refuse_unsupported, tools_of, turns_of
from lmkiln.data.tokenizer.template import Message, is_scored
from lmkiln.errors import LmkilnError

Conversation = list[Message]

TURN_LISTS = ("messages", "conversations", "conversation")
QUESTIONS = ("prompt", "question", "query", "problem", "user", "human", "input", "q")
ANSWERS = ("completion", "answer", "response", "output", "reply", "assistant", "solution", "a")
LAYOUTS = (
    "`messages` of role and content, `conversations` of from and value, `instruction` and "
    "`output`, `prompt` and `completion`, or `question` and `answer`"
)
RECORD_FLAGS = ("label", "kto_tag", "train", "training", "weight")
REJECTED = ("rejected", "rejected_response", "rejected_messages")


def _is_unwanted(fields: Fields, reply: str) -> bool:
    """Return whether a record is marked as one not to learn from. `reply` is its last reply."""
    if any(flag(fields.get(key)) is False for key in RECORD_FLAGS):
        return True
    if flag(fields.get("weight")) not in (None, 1):
        raise Malformed("the record has a weight, and lmkiln scores every reply alike")
    for key in RECORD_FLAGS:
        if (value := flag(fields.get(key))) in (0, -1):
            raise Malformed(
                f"{key} is {value:g}, which may mark a bad reply. If it does, write false, and the "
                "record is skipped. If not, rename the field"
            )
    if flag(chosen := fields.get("chosen")) is False:
        return True
    if flag(chosen) not in (None, True):
        if _last_reply(chosen, "chosen") != reply.strip():
            raise Malformed(
                "chosen is not the last reply. End the conversation with it, or give preferences "
                "to dpo.source"
            )
        return False
    rejected = {key: fields[key] for key in REJECTED if flag(fields.get(key))}
    return any(
        flag(x) is True or _last_reply(x, key) == reply.strip() for key, x in rejected.items()
    )


def _last_reply(value: Any, key: str) -> str:
    """Return the reply of a field that is text, a turn, or a list of either."""
    value = value[-1] if isinstance(value, list) else value
    value = value.get("content", value.get("value")) if isinstance(value, dict) else value
    if not isinstance(value, str):
        raise Malformed(f"{key} should be a reply, a turn or a list of turns")
    return value.strip()


def is_conversation(record: dict[str, Any]) -> bool:
    keys = lowered(record).keys()
    return bool(keys & {*TURN_LISTS, "instruction"} or (keys & {*QUESTIONS} and keys & {*ANSWERS}))


@contextmanager
def naming_record(where: str) -> Iterator[None]:
    try:
        yield
    except Malformed as fault:
        raise LmkilnError(f"{where}: {fault}.") from None


def conversation_of(record: Any, where: str, columns: Sequence[str] = ()) -> Conversation | None:
    """Convert a record, or return None if it is marked as one not to learn from.

    Turns after the assistant's last reply are left out, since they add nothing to the loss.
    """
    fields = lowered({"messages": record} if isinstance(record, list) else record)
    with naming_record(where):
        messages = with_setting(_named(fields, columns) if columns else _messages(fields), fields)
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        if _is_unwanted(fields, messages[replies[-1]]["content"] if replies else ""):
            return None
        if not replies:
            raise Malformed("no turn is the assistant's")
        if not replies[0]:
            raise Malformed("the assistant speaks first, with nothing to answer")
    return messages[: replies[-1] + 1] if any(map(is_scored, messages)) else None


def with_setting(turns: Conversation, fields: Fields) -> Conversation:
    """Add the record's system message and its tools."""
    refuse_unsupported(fields, MEDIA, "the record")
    if flag(fields.get("system")) and turns[:1] and turns[0]["role"] != "system":
        turns = [Message(role="system", content=text_of(fields["system"], "system")), *turns]
    tools = tools_of(fields)
    return [turns[0] | {"tools": tools}, *turns[1:]] if tools and turns else turns


def unscored(turns: Conversation) -> Conversation:
    return [x | {"weight": 0} if x["role"] == "assistant" else x for x in turns]


def has_empty_turn(turns: Conversation) -> bool:
    spoken = (x for x in turns if x["role"] in ("user", "assistant") and "tool_calls" not in x)
    return not turns or not all(x["content"].strip() for x in spoken)


def _messages(fields: Fields) -> Conversation:
    if key := first_of(fields, TURN_LISTS):
        if not isinstance(turns := parsed(fields[key]), list):
            raise Malformed(f"{key} should be a list of turns")
        return turns_of(turns, key)
    if "instruction" in fields:
        return _alpaca(fields)
    if (question := first_of(fields, QUESTIONS)) and (answer := first_of(fields, ANSWERS)):
        return _exchange(fields, question, answer)
    raise Malformed(
        f"a conversation should have {LAYOUTS}. Or name its question and answer in chat.columns"
    )


def _named(fields: Fields, columns: Sequence[str]) -> Conversation:
    names = [name.strip().lower() for name in columns]
    if missing := [name for name in names if name not in fields]:
        raise Malformed(f"chat.columns has {missing[0]}, and the record has {', '.join(fields)}")
    return _exchange(fields, *names)


def _exchange(fields: Fields, question: str, answer: str) -> Conversation:
    """Only the answer is scored. A `context` or an `input` follows a question that is text."""
    asked, given = fields[question], first_of(fields, sorted({"context", "input"} - {question}))
    if isinstance(asked, str) and given and given != answer and flag(fields[given]) is not None:
        asked += f"\n\n{text_of(fields[given], given)}"
    return unscored(turns_of(asked, question)) + turns_of(fields[answer], answer, "assistant")


def _alpaca(fields: Fields) -> Conversation:
    """A blank line joins the instruction and its input. `history` has earlier pairs of turns."""
    given = fields.get("input") or fields.get("context") or ""
    question = text_of(fields["instruction"], "instruction")
    question += f"\n\n{given}" if text_of(given, "input").strip() else ""
    answer = text_of(fields.get(first_of(fields, ("output", *ANSWERS)) or ""), "output")
    history = fields.get("history") or []
    if not (isinstance(history, list) and all(type(x) is list and len(x) == 2 for x in history)):
        raise Malformed("history should be a list of pairs: a question and its answer")
    return [
        Message(role=role, content=text_of(text, "history"))
        for pair in (*history, (question, answer))
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def read_conversations(folder: Path, split: str) -> Iterator[Conversation]:
    return (record["messages"] for record in read_split(folder, split))
