"""JSON and JSON Lines. A record is a string, or an object with the text under one key."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, count
from typing import Any, TextIO

from lmkiln.data.corpus.formats.columns import find_column, require_column
from lmkiln.data.corpus.formats.streams import DOCUMENT_LIMIT, lines, require_size
from lmkiln.errors import LmkilnError

NESTING_LIMIT = 100
_GAP = re.compile(r"[\s,:]*")  # between values

Located = tuple[Any, str]  # a value, and where it stands


def read_json_lines(file: TextIO, name: str, wanted: str) -> Iterator[Located]:
    return _texts(line_records(file, name), wanted)


def read_json(file: TextIO, name: str, wanted: str) -> Iterator[Located]:
    return _texts(json_records(file, name, wanted), wanted)


def line_records(file: TextIO, name: str) -> Iterator[Located]:
    return _each_line(lines(file, name), name)


def json_records(
    file: TextIO, name: str, wanted: str, *, with_lines: bool = False
) -> Iterator[Located]:
    """Yield the records of a JSON list, an object that wraps a list, one record, or JSON Lines."""
    source, head, filled = lines(file, name), io.StringIO(), list[str]()
    while len(filled) < 2 and (line := next(source, "")):
        require_size(head.tell(), name)
        head.write(line)
        filled += [line] * (not line.isspace())
    if filled[1:] and _is_whole(filled[0]):
        head.seek(0)
        return _each_line(chain(head, source), name)

    text = head.getvalue() + file.read(DOCUMENT_LIMIT + 1)
    require_size(len(text), name)
    content = _parse(text, name, first_line=1) if text.strip() else None
    if isinstance(content, dict) and _column(content, wanted) is None:
        lists = [value for value in content.values() if isinstance(value, list)]
        content = lists[0] if len(lists) == 1 else content
    records = content if isinstance(content, list) else [content]
    places = (f"{name}, record {n}" for n in count(1))
    if with_lines and isinstance(content, list):
        numbered = enumerate(_item_lines(text), start=1)
        places = (f"{name}, line {line} (record {n})" for n, line in numbered)
    return zip(records, places, strict=False)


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


def _is_whole(line: str) -> bool:
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _each_line(source: Iterable[str], name: str) -> Iterator[Located]:
    for number, line in enumerate(source, start=1):
        if line := line.lstrip("\ufeff").strip():  # joined files keep their marks
            yield _parse(line, name, number), f"{name}, line {number}"


def _parse(text: str, name: str, first_line: int) -> Any:
    too_deep = f"{name}, line {first_line}: JSON may nest at most {NESTING_LIMIT} levels deep."
    try:
        value = json.loads(text, strict=False, parse_int=float)  # any length of number will do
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


def _column(record: dict[str, Any], wanted: str) -> str | None:
    return find_column(list(record), wanted) or find_column(list(record), wanted.split(".")[0])


def _texts(records: Iterable[Located], wanted: str) -> Iterator[Located]:
    """Yield each record's text. `wanted` may be a path into nested objects, as `article.body`."""
    column: str | None = None
    unnamed: list[Located] = []  # records before the first that shows which key is meant
    for record, where in records:
        if not isinstance(record, dict):
            yield record, where
        elif column is None and _column(record, wanted) is None and len(unnamed) < 100:
            unnamed.append((record, where))
        else:
            if column is None:
                column = _column(record, wanted) or _only_key(unnamed, wanted)
                yield from ((early.get(column), place) for early, place in unnamed)
            key = _column(record, column) or _column(record, wanted)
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
