"""The fields that change what a record means. Each is honoured, or refused by name."""

from typing import Any

Fields = dict[str, Any]  # by names in lower case

VERDICTS = ("label", "kto_tag", "train", "training", "weight")  # of a whole record
SCORING = ("train", "training", "loss", "loss_mask", "label", "weight")  # of a turn
REJECTED = ("rejected", "rejected_response", "rejected_messages")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
UNREAD_IN_RECORD = ("tools", "functions", *MEDIA)
UNREAD_IN_TURN = (
    *("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking"),
    *("train_detail", "training_detail", "mask", "masked", *MEDIA),
)


class Malformed(ValueError):
    """What is wrong with a record, without where it stands."""


def is_unwanted(fields: Fields, reply: str) -> bool:
    """Return whether a record, whose last reply is that, is marked as one not to learn from."""
    _refuse_unread(fields, UNREAD_IN_RECORD, "the record")
    if any(_flag(fields.get(key)) is False for key in VERDICTS):
        return True
    if _flag(fields.get("weight")) not in (None, 1):
        raise Malformed("the record has a weight, and lmkiln scores every reply alike")
    for key in VERDICTS:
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


def require_plain_turn(fields: Fields, is_reply: bool, what: str) -> None:
    """Refuse a turn that holds more than text, or asks to be scored otherwise than it will be."""
    _refuse_unread(fields, UNREAD_IN_TURN, what)
    for key in SCORING:
        value = _flag(fields.get(key))
        is_class = key == "label" and not isinstance(value, int | float)
        if value not in (None, is_reply) and not is_class and (key, value) != ("weight", 1):
            raise Malformed(
                f"{what} has a {key} field of {str(fields[key]).lower()[:20]}, and lmkiln scores "
                "every reply alike, and nothing else. Remove the turn, or the field"
            )


def _refuse_unread(fields: Fields, keys: tuple[str, ...], what: str) -> None:
    if key := next((key for key in keys if _flag(fields.get(key))), None):
        raise Malformed(
            f"{what} has {key}, which lmkiln does not tune on. Remove that field, or put its text "
            "in the content"
        )


def _flag(value: Any) -> Any:
    """Read a value that a table may have turned into text. None is for one that is empty."""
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
