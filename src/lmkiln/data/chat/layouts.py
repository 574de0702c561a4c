"""A record in OpenAI's, ShareGPT's or Alpaca's layout, as a list of messages."""

from typing import Any

from lmkiln.data.chat.flags import Malformed, is_unwanted, require_plain_turn
from lmkiln.data.tokenizer.template import Message
from lmkiln.errors import LmkilnError

Conversation = list[Message]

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


def is_conversation(record: dict[str, Any]) -> bool:
    return bool(_lower(record).keys() & {*TURN_LISTS, "instruction"})


def conversation_of(record: Any, where: str) -> Conversation | None:
    """Convert a record, or return None if it is marked as one not to learn from.

    Any turns after the assistant's last are left out: nothing scores them.
    """
    record = {"messages": record} if isinstance(record, list) else record
    fields = _lower(record) if isinstance(record, dict) else {}
    try:
        messages = _messages(fields)
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        if is_unwanted(fields, messages[replies[-1]]["content"] if replies else ""):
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
    require_plain_turn(fields, role == "assistant", f"turn {number}")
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
    if not isinstance(history, list) or any(
        not isinstance(x, list) or len(x) != 2 for x in history
    ):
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
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # no half pairs


def _lower(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}
