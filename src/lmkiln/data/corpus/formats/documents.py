"""Any supported file as documents."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lmkiln.data.config import SourceConfig
from lmkiln.data.corpus.formats.columns import NoColumn, chat_pointer, require_column
from lmkiln.data.corpus.formats.packed import read_arrow
from lmkiln.data.corpus.formats.plain import MARKER, read_plain, read_whole
from lmkiln.data.corpus.formats.records import (
    Located,
    json_records,
    line_records,
    read_json,
    read_json_lines,
)
from lmkiln.data.corpus.formats.streams import (
    NotText,
    filled_lines,
    open_text,
    reopen_text,
    require_size,
)
from lmkiln.data.corpus.formats.tables import is_quoted, read_table, table_records
from lmkiln.data.corpus.layout import ARROW_FORMATS, TEXT_FORMATS, format_of
from lmkiln.data.corpus.local import Files
from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError

SETTINGS_BYTES = 2**20  # a .json or table among source files is no larger, unless it is data

_SURROGATE = re.compile("[\ud800-\udfff]")


def read_files(files: Files, config: SourceConfig, tally: Tally) -> Iterator[str]:
    """Yield the files' documents. In a folder of code, package.json and its like are code too."""
    is_code = 2 * sum(format_of(name) not in TEXT_FORMATS for name in files) > len(files)
    for name, path in files.items():
        is_settings = (
            is_code
            and config.text_column == "auto"
            and format_of(name) in (".json", ".csv", ".tsv")
            and path.stat().st_size <= SETTINGS_BYTES
        )
        if is_settings and not _has_documents(path, name, config):
            tally.note("files with no text column, read whole like the code beside them", name)
            with open_text(path, name, config.encoding, tally) as file:
                yield from checked(read_whole(file, name), tally)
        else:
            yield from read_file(path, name, config, tally)


def _has_documents(path: Path, name: str, config: SourceConfig) -> bool:
    try:
        return bool(list(read_file(path, name, config, Tally())))
    except LmkilnError:
        return False


def read_file(path: Path, name: str, config: SourceConfig, tally: Tally) -> Iterator[str]:
    try:
        yield from checked(_values(path, name, config, tally), tally)
    except NotText:
        if format_of(name) in TEXT_FORMATS:
            raise
        tally.note("binary files skipped", name, path.stat().st_size)
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        raise LmkilnError(f"Cannot read {name}: {error}") from None


def _values(path: Path, name: str, config: SourceConfig, tally: Tally) -> Iterator[Located]:
    kind, column = format_of(name), config.text_column
    if kind in (".parquet", *ARROW_FORMATS):
        yield from (_read_parquet if kind == ".parquet" else read_arrow)(path, name, column)
        return
    with open_text(path, name, config.encoding, tally) as file:
        reopen = partial(reopen_text, path, name, file.encoding)
        if kind in (".jsonl", ".ndjson"):
            with reopen() as start:  # a JSON list is often saved under this name
                kind = ".json" if next(filled_lines(start, name), "").startswith("[") else kind
        if kind in (".csv", ".tsv"):
            delimiter, quoted = "," if kind == ".csv" else "\t", config.quoted
            if quoted == "auto":
                quoted = is_quoted(reopen, name, column, delimiter, tally)
            yield from read_table(file, name, column, delimiter, tally, quoted)
        elif kind == ".json":
            yield from read_json(file, name, column)
        elif kind in (".jsonl", ".ndjson"):
            yield from read_json_lines(file, name, column)
        else:
            for text, where in (read_plain if kind in TEXT_FORMATS else read_whole)(file, name):
                if markers := text.count(MARKER):
                    tally.note("end-of-text markers kept as text", where, count=markers)
                yield text, where


def read_records(
    path: Path,
    name: str,
    tally: Tally,
    keys: tuple[str, str] = ("choices", "query"),
    encoding: str = "auto",
) -> Iterator[Located]:
    """Yield the records of any of RECORD_FORMATS, each with its location.

    `keys` are a list that a JSON file of one record would have, and a column of a table's header.
    """
    try:
        if (kind := format_of(name)) in (".parquet", ".arrow"):
            is_arrow = kind == ".arrow"
            batches = (
                pa.ipc.open_stream(path) if is_arrow else pq.ParquetFile(path).iter_batches(256)
            )
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((row, f"{name}, row {n}") for n, row in enumerate(rows, start=1))
            return
        with open_text(path, name, encoding, tally) as file:
            if kind in (".csv", ".tsv"):
                yield from table_records(
                    file, name, keys[1], "," if kind == ".csv" else "\t", tally
                )
                return
            with reopen_text(path, name, file.encoding) as start:  # a list, under any name
                first, second = islice(chain(filled_lines(start, name), ("", "")), 2)
            is_list = first.startswith("[") and not (first.endswith("]") and second)
            if kind == ".json" or is_list:
                yield from json_records(file, name, keys[0], with_lines=True)
            else:
                yield from line_records(file, name)
    except NoColumn:
        raise LmkilnError(f"{name} has no header with the column {keys[1]}.") from None
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        raise LmkilnError(f"Cannot read {name}: {error}") from None


def _read_parquet(path: Path, name: str, wanted: str) -> Iterator[Located]:
    if not name.lower().endswith(".parquet"):
        raise LmkilnError(
            f"{name}: parquet is compressed within, and cannot be read from an archive."
        )
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        column, row = require_column(file.schema_arrow.names, wanted, name), 0
        for batch in file.iter_batches(256, columns=[column]):
            for row, value in enumerate(batch[0].to_pylist(), start=row + 1):  # noqa: B020
                yield value, f"{name}, row {row}"


def checked(values: Iterable[Located], tally: Tally) -> Iterator[str]:
    """Yield the values that are text. Empty ones are counted, and anything else is an error."""
    for value, where in values:
        if value is None or value != value or (isinstance(value, str) and not value.strip()):
            tally.note("documents without text skipped", where)  # pandas writes NaN for these
            continue
        if isinstance(value, list) and any(
            isinstance(x, dict) and {"role", "from"} & {*x} for x in value
        ):
            raise chat_pointer(where)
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
