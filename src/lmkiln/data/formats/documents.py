"""Read any supported file: as documents of text, or as the records of conversations and tasks."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import tee
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lmkiln.data.config import SourceConfig
from lmkiln.data.corpus.layout import (
    COLUMNAR_FORMATS,
    CSV_FORMATS,
    JSON_FORMATS,
    PAGE_FORMATS,
    TEXT_FORMATS,
    WIKI,
    format_of,
    is_code,
)
from lmkiln.data.corpus.local import Files
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.formats.extraction import EXTRACTED, Extraction
from lmkiln.data.formats.kinds import ASSET, MARKUP, WHOLE, kinds_of
from lmkiln.data.formats.records import (
    Located,
    NoColumn,
    json_records,
    not_documents,
    record_texts,
    require_column,
)
from lmkiln.data.formats.streams import NotText, TextFile, require_size
from lmkiln.data.formats.tables import Table
from lmkiln.errors import LmkilnError

MARKER = "<|endoftext|>"  # separates the documents of a .txt or .md file
SETTINGS_BYTES = 2**20  # among source code, a larger .json or table is data
BATCH_ROWS = 256
_WIKI_ARTICLE = re.compile(r"^<doc [^\n]*>$(.*?)(?:^</doc>$|\Z)", re.MULTILINE | re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_files(
    files: Files, config: SourceConfig, tally: Tally, extraction: Extraction | None = None
) -> Iterator[str]:
    """Yield the files' documents. In a folder of code, package.json and the like are code too."""
    kinds, has_code = kinds_of(files, config), is_code(files)
    with closing((extraction or Extraction()).pieces(files, kinds, config.encoding)) as extracted:
        for name, path in files.items():
            if (kind := kinds[name]) in EXTRACTED:
                with _naming_file(name):
                    for piece in next(extracted):
                        tally.add(piece.tally, name)
                        yield from checked(((text, name) for text in piece.texts), tally)
            elif kind == ASSET:
                tally.note("scripts and styles of web pages skipped", name, path.stat().st_size)
            elif has_code and _is_settings(path, name, config):
                tally.note("files with no text column, read whole like the code beside them", name)
                yield from _documents(path, name, WHOLE, config, tally)
            else:
                yield from _documents(path, name, kind, config, tally)


def read_file(path: Path, name: str, config: SourceConfig, tally: Tally) -> Iterator[str]:
    return read_files({name: path}, config, tally)


def _is_settings(path: Path, name: str, config: SourceConfig) -> bool:
    if config.text_column != "auto" or (kind := format_of(name)) not in (".json", *CSV_FORMATS):
        return False
    try:
        is_small = path.stat().st_size <= SETTINGS_BYTES
        return is_small and not list(_documents(path, name, kind, config, Tally()))
    except LmkilnError:
        return True


def _documents(
    path: Path, name: str, kind: str, config: SourceConfig, tally: Tally
) -> Iterator[str]:
    try:
        with _naming_file(name):
            yield from checked(_texts(path, name, kind, config, tally), tally)
    except NotText:
        if format_of(name) in TEXT_FORMATS:
            raise
        tally.note("binary files skipped", name, path.stat().st_size)


def _texts(
    path: Path, name: str, kind: str, config: SourceConfig, tally: Tally
) -> Iterator[Located]:
    columns = config.text_columns
    if kind in COLUMNAR_FORMATS:
        yield from _side_by_side([_columnar_rows(path, name, wanted) for wanted in columns])
        return
    if kind == ".wet":
        from lmkiln.data.formats.crawls import crawled_pages

        own = Tally()
        yield from ((page.text(), name) for page in crawled_pages(path, own))
        tally.add(own, name)
        return
    file = TextFile.detect(path, name, config.encoding, tally)
    if kind in JSON_FORMATS:
        copies = tee(json_records(file, *columns), len(columns))
        yield from _side_by_side(list(map(record_texts, copies, columns)))
    elif kind in CSV_FORMATS and any(map(str.strip, file.lines())):
        table = Table(file, columns[0])
        keys = [require_column(table.header, x, f"{name}, line {table.line}") for x in columns]
        for row, where in table.rows(tally, config.quoted):
            yield joined([row.get(key) for key in keys]), where
    elif kind == WIKI:
        yield from ((x[1].strip(), name) for x in _WIKI_ARTICLE.finditer(file.read()))
    else:
        if kind == MARKUP:
            tally.name("files of XML, JSON or other markup, trained on with all of it", name)
        elif format_of(name) in PAGE_FORMATS:
            tally.note("web pages read with their markup, like the code beside them", name)
        is_marked = format_of(name) in (".txt", ".md")
        for text, where in _marked_documents(file) if is_marked else [(file.read(), name)]:
            if markers := text.count(MARKER):
                tally.note("end-of-text markers kept as text", where, count=markers)
            yield text, where


def _side_by_side(columns: list[Iterator[Located]]) -> Iterator[Located]:
    return ((joined([x for x, _ in row]), row[0][1]) for row in zip(*columns, strict=True))


def joined(cells: Sequence[Any]) -> Any:
    """Join a record's texts with blank lines. A cell that is no text is returned, to be refused."""
    if len(cells) == 1:
        return cells[0]
    texts = [cell for cell in cells if not _is_empty(cell)]
    others = [cell for cell in texts if not isinstance(cell, str)]
    return others[0] if others else "\n\n".join(map(str.strip, texts))


def _is_empty(value: object) -> bool:
    """pandas writes NaN for an empty cell."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def read_records(
    path: Path, name: str, tally: Tally, keys: Sequence[str], encoding: str = "auto"
) -> Iterator[Located]:
    """Yield the records of any of RECORD_FORMATS.

    A JSON object with one of the keys is a single record. A table's header is the line with one.
    """
    with _naming_file(name):
        if (kind := format_of(name)) in COLUMNAR_FORMATS:
            yield from _columnar_rows(path, name)
            return
        file = TextFile.detect(path, name, encoding, tally)
        if kind in JSON_FORMATS:
            yield from json_records(file, *keys, with_lines=True)
        elif any(map(str.strip, file.lines())):
            rows = _table(file, keys).rows(tally)
            yield from ((row, where) for row, where in rows if "".join(row.values()).strip())


def _table(file: TextFile, columns: Sequence[str]) -> Table:
    """Take the earliest header of several columns, since a title or a cell may be such a word."""
    found = []
    for column in columns:
        with suppress(NoColumn):
            found.append(Table(file, column))
    if not found:
        advice = " Rename one, or name a chat's in chat.columns." * bool(columns[1:])
        raise LmkilnError(
            f"{file.name} has no header with the column {' or '.join(columns)}.{advice}"
        )
    return min(found, key=lambda table: (sum(map(bool, table.header)) < 2, table.line))


@contextmanager
def _naming_file(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        raise LmkilnError(f"Cannot read {name}: {error}") from None


def _columnar_rows(path: Path, name: str, wanted: str | None = None) -> Iterator[Located]:
    """Yield the rows of a parquet or Arrow file, or only their `wanted` column."""
    if not name.lower().endswith(COLUMNAR_FORMATS):
        raise LmkilnError(f"{name}: parquet and Arrow cannot be read compressed. Decompress it.")
    with pa.OSFile(str(path)) as file:
        if format_of(name) == ".parquet":
            reader = pq.ParquetFile(file, page_checksum_verification=True)
            column = wanted and require_column(reader.schema_arrow.names, wanted, name)
            batches = reader.iter_batches(BATCH_ROWS, columns=column and [column])
        else:
            is_stream = file.read_at(6, 0) != b"ARROW1"  # as `save_to_disk` writes it
            file.seek(0)
            batches = reader = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file)
            column = wanted and require_column(reader.schema.names, wanted, name)
            if not is_stream:
                batches = map(reader.get_batch, range(reader.num_record_batches))
        values = (x for batch in batches for x in (batch[column] if column else batch).to_pylist())
        yield from ((value, f"{name}, row {n}") for n, value in enumerate(values, start=1))


def _marked_documents(file: TextFile) -> Iterator[tuple[str, str]]:
    """Yield the text between end-of-text markers, without the blank lines around it."""
    parts: list[str] = []
    name, length, start, any_found = file.name, 0, 1, False
    for number, line in enumerate(file.lines(), start=1):
        for part in _around_markers(line) if MARKER in line else (line,):
            if part is None:
                if parts:
                    yield "".join(parts).rstrip(), f"{name}, line {start}"
                parts, length = [], 0
            elif parts or part.strip():
                start = start if parts else number
                parts.append(part)
                length, any_found = length + len(part), True
                require_size(length, name)
    if parts or not any_found:
        yield "".join(parts).rstrip(), f"{name}, line {start}"


def _around_markers(line: str) -> list[str | None]:
    """Return a line's text, with None for each marker that separates documents.

    Markers count only on a line that begins or ends with one. Other text may mention them.
    """
    if not (line.lstrip().startswith(MARKER) or line.rstrip().endswith(MARKER)):
        return [line]
    return [part for text in line.split(MARKER) for part in (None, text)][1:]


def checked(values: Iterable[Located], tally: Tally) -> Iterator[str]:
    """Yield the values that are text. Empty ones are counted, and anything else is an error."""
    for value, where in values:
        if _is_empty(value):
            tally.note("documents without text skipped", where)
            continue
        if isinstance(value, list) and any(
            isinstance(x, dict) and {"role", "from"} & {*x} for x in value
        ):
            raise not_documents(where)
        if not isinstance(value, str):
            raise LmkilnError(
                f"{where}: the text is {repr(value)[:40]}, not a string. Check data.text_column."
            )
        require_size(len(value), where)
        if not value.isascii():
            value, replaced = _SURROGATE.subn("\ufffd", value)
            if replaced:
                tally.note("lone surrogates replaced", where, count=replaced)
        yield value
