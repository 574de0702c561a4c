"""CSV and TSV, as spreadsheets and programs write them."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import TextIO

from lmkiln.data.corpus.formats.columns import chat_pointer, find_column, no_column, require_column
from lmkiln.data.corpus.formats.streams import DOCUMENT_LIMIT, lines
from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError

HEADER_WITHIN = 50  # lines
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_LONE_QUOTE = re.compile(r'(?<!")"(?!"|$)')  # inside a quoted cell, it would be doubled


def read_table(
    file: TextIO, name: str, wanted: str, usual: str, tally: Tally, quoted: bool = True
) -> Iterator[tuple[str | None, str]]:
    """Yield the text column of a table. `usual` is the delimiter that its extension implies.

    Unless it is `quoted`, a quotation mark is a character like any other.
    """
    for _, cells, column, where in _rows(file, name, wanted, usual, tally, quoted):
        yield cells[column] if column < len(cells) else None, where


def table_records(
    file: TextIO, name: str, wanted: str, usual: str, tally: Tally
) -> Iterator[tuple[dict[str, str], str]]:
    """Yield the rows that have any text, by column. The header is the line that has `wanted`."""
    for header, cells, _, where in _rows(file, name, wanted, usual, tally, quoted=True):
        if "".join(cells).strip():
            yield dict(zip(header, cells, strict=False)), where


def _rows(
    file: TextIO, name: str, wanted: str, usual: str, tally: Tally, quoted: bool
) -> Iterator[tuple[list[str], list[str], int, str]]:
    """Yield the header, a row's cells, the wanted column's index, and where the row stands."""
    csv.field_size_limit(DOCUMENT_LIMIT)
    source = lines(file, name)
    blank, head = _head(source)
    if not head:
        yield [], [], 0, name
        return
    row, delimiter, header = _find_header(head, name, wanted, usual, blank)
    column = header.index(require_column(header, wanted, f"{name}, line {blank + row + 1}"))
    if above := [line for line in head[:row] if line.strip()]:
        tally.note("lines above a header skipped", name, len("".join(above).encode()), len(above))

    body = chain(head[row + 1 :], source)
    padded = any(cell.startswith(" ") for cell in header[1:])  # "id, text"
    reader = csv.reader(
        body,
        delimiter=delimiter,
        strict=True,
        skipinitialspace=padded,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    names, first = [cell.strip() for cell in header], blank + row + 2
    is_wide, where = sum(map(bool, names)) > 1, f"{name}, line {first}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]) or _too_few(
                cells, is_wide, column
            ):
                raise LmkilnError(
                    f"{where}: {len(cells)} cells under a header of {len(header)}. Text with a "
                    f"{delimiter!r} or a line break in it must be in double quotes."
                )
            if [cell.strip() for cell in cells] == names:
                tally.note("repeated headers skipped", where)
            elif cells:
                yield header, cells, column, where
            where = f"{name}, line {first + reader.line_num}"
    except csv.Error as error:
        raise LmkilnError(
            f"{where}: {error}. A cell that starts with a double quote must end with one, and "
            "double those within it. If this file does not quote its cells, set data.quoted=false."
        ) from None


def is_quoted(
    reopen: Callable[[], TextIO], name: str, wanted: str, usual: str, tally: Tally
) -> bool:
    """Tell whether a table quotes its cells. Spreadsheets do; with tabs, many programs do not.

    Each reading is tried. Of two that fit the header, the quotation marks themselves decide.
    """

    def rows(quoted: bool) -> int | None:
        try:
            with reopen() as file:
                return sum(1 for _ in read_table(file, name, wanted, usual, Tally(), quoted))
        except LmkilnError:
            return None

    with reopen() as file:
        blank, head = _head(source := lines(file, name))
        if not head:
            return True
        row, delimiter, header = _find_header(head, name, wanted, usual, blank)
        if delimiter != "\t" or '"' in head[row]:
            return True
        opens = escaped = stray = False
        for line in (line for line in chain(head[row + 1 :], source) if '"' in line):
            for cell in line.rstrip("\n").split("\t"):
                opens |= cell.lstrip(" ").startswith('"')
                escaped |= '""' in cell and len(cell) > 2 and bool(_QUOTED_CELL.fullmatch(cell))
                stray |= not cell.lstrip(" ").startswith('"') and bool(_LONE_QUOTE.search(cell))
    if not opens or (plain_rows := rows(quoted=False)) is None:
        return True
    quoted_rows = rows(quoted=True)
    swallows_rows = len(header) > 1 and quoted_rows != plain_rows
    if not (stray or swallows_rows or quoted_rows is None):
        if not escaped and quoted_rows == plain_rows:
            tally.note("tables taken as quoted (data.quoted=false keeps the marks)", name)
        return True
    if escaped:
        raise LmkilnError(
            f"{name} is ambiguous: some cells are quoted as a spreadsheet does it, and others "
            "cannot be. Set data.quoted to true, or to false to keep every mark as text."
        )
    tally.note("tables taken as unquoted, with their quotation marks as text", name)
    return False


def _too_few(cells: list[str], is_wide: bool, column: int) -> bool:
    """Return whether a row was cut short.

    Writers may leave off empty cells at the end, but one lone cell is the rest of a broken line.
    """
    lone = len(cells) == 1 and is_wide
    return (lone or len(cells) <= column) and any(cell.strip() for cell in cells)


def _head(source: Iterator[str]) -> tuple[int, list[str]]:
    """Count the blank lines at the start, and take the lines that may hold the header."""
    for blank, line in enumerate(source):
        if line.strip():
            return blank, [line, *islice(source, HEADER_WITHIN - 1)]
    return 0, []


def _find_header(
    head: list[str], name: str, wanted: str, usual: str, blank: int
) -> tuple[int, str, list[str]]:
    """Find the first line that names the column, and the delimiter under which it does."""
    found = []
    for row, line in enumerate(head):
        declared = head[0][4] if head[0].lower().startswith("sep=") and len(head[0]) > 5 else ""
        for delimiter in dict.fromkeys(f"{declared}{usual},;\t|"):
            cells = next(csv.reader([line], delimiter=delimiter), [])
            bare = [cell.replace('"', "") for cell in cells]
            if find_column(bare, wanted) is not None:
                found.append((row, delimiter, bare))
                break
    if not found and wanted == "auto":  # an Alpaca table may have a title above its header
        for row, line in enumerate(head):
            if {"instruction", "output"} <= set(re.split(r'[,;\t|"\s]+', line.lower())[:12]):
                raise chat_pointer(f"{name}, line {blank + row + 1}")
    if not found:
        first = head[0]
        cells = next(csv.reader([first], delimiter=max(f"{usual},;\t|", key=first.count)))
        raise no_column(cells, wanted, f"{name}, line {blank + 1}")
    # A title may itself be the word "Text". Then the header is the next such line, with more cells.
    title = len(found) > 1 and sum(map(bool, found[0][2])) == 1 and found[1][0] - found[0][0] <= 3
    return found[1] if title and sum(map(bool, found[1][2])) > 1 else found[0]
