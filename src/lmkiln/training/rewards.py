"""What a reply is worth: the built-in `exact`, or a function of the user's."""

import math
import numbers
import re
from collections.abc import Callable
from decimal import Decimal
from inspect import signature

from lmkiln.data.chat.preferences import answer_of
from lmkiln.data.chat.stored import Record
from lmkiln.data.tokenizer.chatml import THINK_END
from lmkiln.errors import LmkilnError
from lmkiln.plugins.plugin import Plugin

Reward = Callable[[str, Record], float]

_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_ANNOUNCED = re.compile(r"(?:####|\banswer(?: is:?|:))\s*(.+)", re.IGNORECASE)
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
)


def final_answer(text: str) -> tuple[str, bool]:
    """Return the last answer that a text marks, or else all of it; and whether it is marked."""
    text = text.rpartition(THINK_END)[2].strip()
    for form in (_BOXED, _TAGGED, _ANNOUNCED):
        if found := form.findall(text):
            return found[-1], True
    return text, False


def exact(reply: str, record: Record) -> float:
    """Return 1 if the reply's final answer is the record's. Numbers are compared as numbers."""
    (given, is_marked), wanted = final_answer(reply), _plain(final_answer(answer_of(record))[0])
    if not _NUMBER.fullmatch(wanted):
        return float(wanted in (_plain(given), _plain(given.rpartition("\n")[2])))
    found = _NUMBER.findall(given)
    return float(bool(found) and _value(found[0 if is_marked else -1]) == _value(wanted))


def _plain(answer: str) -> str:
    return " ".join(answer.casefold().split()).strip("*$\"'` ").rstrip(".!").strip("*$\"'` ")


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def own_reward(plugin: Plugin) -> Reward:
    """Load the user's `NAME(reply, record)`, whose result is checked at each call."""
    function = plugin.load()
    try:
        signature(function).bind("", {})
    except TypeError:
        raise LmkilnError(
            f"grpo.reward is {plugin.entry}, which should take a reply and a record."
        ) from None

    def checked(reply: str, record: Record) -> float:
        value = function(reply, record)
        value = (
            value.item() if getattr(value, "shape", None) == () else value
        )  # NumPy's, or torch's
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise LmkilnError(
                f"{plugin.entry} returned {repr(value)[:40]} for the reply {reply[:60]!r}, and "
                "should return a finite number."
            )
        return float(value)

    return checked
