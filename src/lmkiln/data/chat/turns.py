"""One turn of a conversation, with its reasoning, its calls and whether it is scored."""

import json
from typing import Any

from lmkiln.data.chat.fields import (
    Fields,
    Malformed,
    as_json,
    first_of,
    flag,
    lowered,
    parsed,
    text_of,
)
from lmkiln.data.tokenizer.template import Message, Tools

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
FLAGS = ("train", "training", "loss", "loss_mask", "label", "weight")
REASONING = ("reasoning_content", "reasoning", "thinking")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
UNSUPPORTED = ("train_detail", "training_detail", "mask", "masked", *MEDIA)


def turns_of(value: Any, key: str, role: str = "user") -> list[Message]:
    """Convert a field that holds a list of turns, one turn, or the text of a turn in that role."""
    if not isinstance(value, list | dict):
        return [Message(role=role, content=text_of(value, key))]
    turns = value if isinstance(value, list) else [value]
    return [_turn(lowered(turn), f"turn {n}") for n, turn in enumerate(turns, start=1)]


def _turn(fields: Fields, what: str) -> Message:
    if not isinstance(speaker := fields.get("role") or fields.get("from"), str):
        raise Malformed(f"{what} should have role and content, or from and value")
    if (role := ROLES.get(speaker := speaker.strip().lower())) is None:
        raise Malformed(
            f"{what} has the role {speaker[:40]!r}, and lmkiln tunes on system, user, assistant "
            "and tool"
        )
    refuse_unsupported(fields, UNSUPPORTED, what)
    content: Any = fields.get(first_of(fields, ("value", "content")) or "")
    given = flag(fields.get("tool_calls")) or flag(fields.get("function_call"))
    if speaker == "function_call":  # ShareGPT's way
        content, given = "", content
    is_listed = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if role == "tool" and not (is_listed and all("text" in part for part in content)):
        content = (
            content
            if isinstance(content, str)
            else json.dumps(as_json(content), ensure_ascii=False)
        )
    elif is_listed:
        content = "".join(text_of(part.get("text"), f"a part of {what}") for part in content)
    turn = Message(role=role, content=text_of(content or "" if given else content, what))
    thought = next((key for key in REASONING if flag(fields.get(key))), None)
    if (given or thought) and role != "assistant":
        raise Malformed(f"{what} has {thought or 'calls'}, and is not the assistant's")
    if thought:
        turn["reasoning_content"] = text_of(fields[thought], f"the {thought} of {what}")
    if given:
        turn["tool_calls"] = [_call(call, what) for call in _listed(given)]
    if role == "tool" and fields.get("tool_call_id"):
        turn["tool_call_id"] = text_of(fields["tool_call_id"], f"the tool_call_id of {what}")
    if role == "tool" and fields.get("name"):
        turn["name"] = text_of(fields["name"], f"the name of {what}")
    return turn | {"weight": 0} if _is_left_out(fields, role == "assistant", what) else turn


def _is_left_out(fields: Fields, is_reply: bool, what: str) -> bool:
    """Return whether a reply is marked as not to be scored. No other turn ever is scored."""
    marks = {key: x for key in FLAGS if (x := flag(fields.get(key))) is not None}
    if not isinstance(marks.get("label", 0), int | float):  # the name of a class
        del marks["label"]
    for key, value in marks.items():
        if value not in (0, 1) or (value and not is_reply and key != "weight"):
            raise Malformed(
                f"{what} has a {key} field of {str(fields[key]).lower()[:20]}, and lmkiln scores "
                "a reply wholly or not at all, and no other turn. Remove the field"
            )
    return is_reply and 0 in marks.values()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value := parsed(value), list) else [value]


def _function(item: Any, what: str) -> dict[str, Any]:
    """Return a call's or a tool's function, which older layouts do not wrap."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise Malformed(f"{what} should have a function with a name")
    return dict(as_json(function))


def _call(call: Any, what: str) -> dict[str, Any]:
    function = _function(call, f"a call of {what}")
    arguments = parsed(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise Malformed(f"the arguments of a call of {what} should be a JSON object")
    known = {"id": str(call["id"])} if call.get("id") else {}
    function = {"name": function["name"], "arguments": as_json(arguments)}
    return known | {"type": "function", "function": function}


def tools_of(fields: Fields) -> Tools:
    """Return a record's tools in OpenAI's layout."""
    given = flag(fields.get("tools")) or flag(fields.get("functions")) or []
    tools = (_function(parsed(tool), "each of the tools") for tool in _listed(given))
    return [{"type": "function", "function": function} for function in tools]


def refuse_unsupported(fields: Fields, keys: tuple[str, ...], what: str) -> None:
    if key := next((key for key in keys if flag(fields.get(key))), None):
        raise Malformed(
            f"{what} has {key}, which lmkiln does not tune on. Remove that field, or put its text "
            "in the content"
        )
