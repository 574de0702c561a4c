"""The fields of a record, as files and tables really hold them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

Fields = dict[str, Any]  # by names in lower case


class Malformed(ValueError):
    """What is wrong with a record. The caller adds its place in the file."""


def lowered(record: Any) -> Fields:
    return {k.strip().lower(): x for k, x in record.items()} if isinstance(record, dict) else {}


def first_of(fields: Fields, keys: Iterable[str]) -> str | None:
    return next((key for key in keys if fields.get(key) is not None), None)


def flag(value: Any) -> Any:
    """Read a value that a table may have stored as text. An empty value gives None."""
    spelt = {"true": True, "false": False, "0": 0, "1": 1, "-1": -1, "0.0": 0, "1.0": 1}
    if isinstance(value, str):
        word = value.strip().lower()
        return None if word in ("", "[]", "null") else spelt.get(word, value)
    return None if value != value or value in ([], {}) else value


def parsed(value: Any) -> Any:
    """Read a list or an object that may be stored as JSON within a text."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def text_of(value: Any, what: str) -> str:
    """Return text. A whole number counts, as it does when a table is saved as CSV."""
    if value is None:
        raise Malformed(f"{what} has no text")
    if type(value) not in (str, int):
        raise Malformed(f"{what} is {repr(value)[:40]}, and should be text in quotes")
    return str(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_json(value: Any) -> Any:
    """Return what JSON can hold of a value: a date becomes text, and a lone surrogate U+FFFD."""
    return json.loads(text_of(json.dumps(value, ensure_ascii=False, default=str), ""))
