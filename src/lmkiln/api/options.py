"""Check a model's options before it is loaded, and name them as their caller spells them."""

import math
import sys
from collections.abc import Callable
from numbers import Integral, Real

from lmkiln.errors import LmkilnError

RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 1, sys.maxsize),
    "temperature": (Real, 0, math.inf),
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "seed": (Integral, 0, 2**63 - 1),
    "limit": (Integral, 1, math.inf),
    "shots": (Integral, 0, math.inf),
    "port": (Integral, 0, 65535),
}


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def require_options(spelt: Callable[[str], str] = str, /, **options: float | None) -> None:
    for name, value in options.items():
        kind, low, high = RANGES[name]
        if value is None and name in ("limit", "shots"):
            continue
        if value is None or not isinstance(value, kind):
            number = "a whole number" if kind is Integral else "a number"
            raise LmkilnError(f"{spelt(name)} is {value!r}, and should be {number}.")
        if not low <= value <= high or value == math.inf:
            wanted = f"{low} or more" if high == math.inf else f"from {low} to {high}"
            raise LmkilnError(f"{spelt(name)} is {value}, and should be {wanted}.")


def require_text(what: str, text: str) -> None:
    if not isinstance(text, str):
        raise LmkilnError(f"{what} should be text, and is of the type {type(text).__name__}.")
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise LmkilnError(f"{what} is not valid UTF-8.")
