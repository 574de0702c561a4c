"""JSON and JSON Lines as records, and which key or column of a record holds the text."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count, islice
from typing import Any

from lmkiln.data.corpus.layout import format_of
from lmkiln.data.formats.streams import TextFile
from lmkiln.errors import LmkilnError, suggest

USUAL_NAMES = ("text", "content", "body", "document", "story")
CHAT_NAMES = ("messages", "conversations", "instruction")
NESTING_LIMIT = 100
_GAP = re.compile(r"[\s,:]*")  # between JSON values

Located = tuple[Any, str]  # a value, and its place in a file


def find_column(names: Sequence[str], wanted: str) -> str | None:
    """Find the wanted column, or for `auto` the first usual one, ignoring case and spaces."""
    for candidate in USUAL_NAMES if wanted == "auto" else (wanted,):
        alike = [name for name in names if name.strip().lower() == candidate.strip().lower()]
        if alike:
            return candidate if candidate in alike else alike[0]
    return None


def require_column(names: Sequence[str], wanted: str, where: str) -> str:
    if (name := find_column(names, wanted)) is not None:
        if names.count(name) > 1:
            raise LmkilnError(f"{where}: two columns are named {name}. Rename one.")
        return name
    if wanted == "auto" and len(names) == 1:
        return names[0]
    raise no_column(names, wanted, where)


class NoColumn(LmkilnError):
    """A table lacks the wanted column."""


def not_documents(where: str) -> LmkilnError:
    return NoColumn(
        f"{where}: these are conversations, not documents. Tune on them with `lmkiln set "
        "chat.source=...`, or name a column of plain text in data.text_column."
    )


def no_column(names: Sequence[str], wanted: str, where: str) -> LmkilnError:
    if wanted == "auto" and any(name.strip().lower() in CHAT_NAMES for name in names):
        return not_documents(where)
    sought = " or ".join(USUAL_NAMES) if wanted == "auto" else wanted
    hint = "" if wanted == "auto" else suggest(wanted, names)
    hint = f" Several are written as a list: [{wanted}]." if "," in wanted else hint
    return NoColumn(
        f"{where}: no column is named {sought}.{hint} Set data.text_column to one of: "
        f"{', '.join(repr(name[:40]) for name in names[:20])}."
    )


def json_records(file: TextFile, *wanted: str, with_lines: bool = False) -> Iterator[Located]:
    """Yield the records of JSON Lines, a JSON list, an object that wraps a list, or one object.

    An object that has a `wanted` key is a record. `with_lines` parses a list a second time, to
    find the line of each item.
    """
    if _is_json_lines(file):
        for number, line in enumerate(file.lines(), start=1):
            if line := line.lstrip("\ufeff").strip():  # concatenated files keep their marks
                yield _parse(line, file.name, number), f"{file.name}, line {number}"
        return
    text = file.read()
    content = _parse(text, file.name, first_line=1) if text.strip() else None
    if isinstance(content, dict) and all(key_of(content, key) is None for key in wanted):
        lists = [value for value in content.values() if isinstance(value, list)]
        content = lists[0] if len(lists) == 1 else content
    places = (f"{file.name}, record {n}" for n in count(1))
    if with_lines and isinstance(content, list):
        numbered = enumerate(_item_lines(text), start=1)
        places = (f"{file.name}, line {line} (record {n})" for n, line in numbered)
    yield from zip(content if isinstance(content, list) else [content], places, strict=False)


def _item_lines(text: str) -> Iterator[int]:
    """Yield the line on which each item starts, of a JSON list or of an object's only list."""
    decoder = json.JSONDecoder(strict=False, parse_int=float)

    def next_value(end: int) -> int:
        return next(_GAP.finditer(text, end)).end()

    start = first = next_value(0)
    while text[start] != "[":  # an object's key, or another of its values
        start = next_value(start + 1 if start == first else decoder.raw_decode(text, start)[1])
    line, counted, start = 1, 0, next_value(start + 1)
    while text[start] != "]":
        line, counted = line + text.count("\n", counted, start), start
        yield line
        start = next_value(decoder.raw_decode(text, start)[1])


def _is_json_lines(file: TextFile) -> bool:
    """Decide by the first two lines: people save either kind of JSON under either extension."""
    head = list(islice(filter(None, map(str.strip, file.lines())), 2))
    if format_of(file.name) != ".json" and not "".join(head).startswith("["):
        return True
    with suppress(ValueError, RecursionError):
        if len(head) == 2:
            json.loads(head[0], strict=False)
            return True
    return False


def _parse(text: str, name: str, first_line: int) -> Any:
    too_deep = f"{name}, line {first_line}: JSON may nest at most {NESTING_LIMIT} levels deep."
    try:
        value = json.loads(text, strict=False, parse_int=_number)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise LmkilnError(f"{name}, line {line}: not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise LmkilnError(too_deep) from None
    level = [value]
    for _ in range(NESTING_LIMIT + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        level = [
            x for item in containers for x in (item.values() if isinstance(item, dict) else item)
        ]
    raise LmkilnError(too_deep)


def _number(digits: str) -> int | float:
    return int(digits) if len(digits) < 100 else float(digits)  # int refuses thousands of digits


def key_of(record: dict[str, Any], wanted: str) -> str | None:
    return find_column(list(record), wanted) or find_column(list(record), wanted.split(".")[0])


def record_texts(records: Iterable[Located], wanted: str) -> Iterator[Located]:
    """Yield each record's text. `wanted` may be a path into nested objects, as `article.body`."""
    column: str | None = None
    unnamed: list[Located] = []  # records before the first that shows which key is meant
    for record, where in records:
        if not isinstance(record, dict):
            yield record, where
        elif column is None and key_of(record, wanted) is None and len(unnamed) < 100:
            unnamed.append((record, where))
        else:
            if column is None:
                column = key_of(record, wanted) or _only_key(unnamed, wanted)
                yield from ((early.get(column), place) for early, place in unnamed)
            key = key_of(record, column) or key_of(record, wanted)
            yield None if key is None else _descend(record[key], key, wanted), where
    if column is None and unnamed:
        column = _only_key(unnamed, wanted)
        yield from ((early.get(column), place) for early, place in unnamed)


def _only_key(records: list[Located], wanted: str) -> str:
    keys = list(dict.fromkeys(key for record, _ in records for key in record))
    return require_column(keys, wanted, records[0][1])


def _descend(value: Any, key: str, wanted: str) -> Any:
    for part in wanted.split(".")[1:] if "." not in key else ():
        value = value.get(part) if isinstance(value, dict) else None
    return value
