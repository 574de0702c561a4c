"""CSV and TSV, as spreadsheets and programs write them."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from typing import Literal

from lmkiln.data.corpus.layout import format_of
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.formats.records import find_column, no_column, not_documents, require_column
from lmkiln.data.formats.streams import DOCUMENT_LIMIT, TextFile
from lmkiln.errors import LmkilnError

HEADER_WITHIN = 50  # lines
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_LONE_QUOTE = re.compile(r'(?<!")"(?!"|$)')  # inside a quoted cell, it would be doubled


class Table:
    """A CSV or TSV file. Its header is the first line that names the wanted column."""

    def __init__(self, file: TextFile, wanted: str) -> None:
        self.file, self.name = file, file.name
        csv.field_size_limit(DOCUMENT_LIMIT)
        numbered = dropwhile(lambda item: not item[1].strip(), enumerate(file.lines(), start=1))
        head = dict(islice(numbered, HEADER_WITHIN))
        self.line, self.delimiter, self.header = _find_header(head, self.name, wanted)
        self.column = require_column(self.header, wanted, f"{self.name}, line {self.line}")
        self._titles = [line for n, line in head.items() if n < self.line and line.strip()]
        self._may_be_unquoted = self.delimiter == "\t" and '"' not in head[self.line]

    def rows(
        self, tally: Tally, quoted: bool | Literal["auto"] = True
    ) -> Iterator[tuple[dict[str, str], str]]:
        """Yield each row by column. Unless `quoted`, a quotation mark is an ordinary character."""
        quoted = self._is_quoted(tally) if quoted == "auto" else quoted
        if titles := self._titles:
            n_bytes = len("".join(titles).encode())
            tally.note("lines above a header skipped", self.name, n_bytes, len(titles))
        reader = csv.reader(
            self._body(),
            delimiter=self.delimiter,
            strict=True,
            skipinitialspace=any(cell.startswith(" ") for cell in self.header[1:]),  # "id, text"
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        )
        names, where = list(map(str.strip, self.header)), f"{self.name}, line {self.line + 1}"
        try:
            for cells in reader:
                if len(cells) != len(names) and self._is_broken(cells):
                    raise LmkilnError(
                        f"{where}: {len(cells)} cells under a header of {len(names)}. Text with a "
                        f"{self.delimiter!r} or a line break in it must be in double quotes."
                    )
                if cells and cells[0].strip() == names[0] and [*map(str.strip, cells)] == names:
                    tally.note("repeated headers skipped", where)
                elif cells:
                    yield dict(zip(self.header, cells, strict=False)), where
                where = f"{self.name}, line {self.line + 1 + reader.line_num}"
        except csv.Error as error:
            raise LmkilnError(
                f"{where}: {error}. A cell that starts with a double quote must end with one, and "
                "double those within it. If this file does not quote, set data.quoted=false."
            ) from None

    def _body(self) -> Iterator[str]:
        return islice(self.file.lines(), self.line, None)

    def _is_broken(self, cells: list[str]) -> bool:
        """Writers may add or omit empty cells at the end. A lone cell is part of a broken line."""
        is_lone = len(cells) == 1 and sum(bool(name.strip()) for name in self.header) > 1
        is_short = is_lone or len(cells) <= self.header.index(self.column)
        return bool("".join(cells if is_short else cells[len(self.header) :]).strip())

    def _count_rows(self, quoted: bool) -> int | None:
        with suppress(LmkilnError):
            return sum(1 for _ in self.rows(Tally(), quoted))
        return None

    def _is_quoted(self, tally: Tally) -> bool:
        """Spreadsheets quote their cells, but many programs that write tabs do not.

        Both readings are tried. If both fit the header, the quotation marks themselves decide.
        """
        if not self._may_be_unquoted:
            return True
        opens = escaped = stray = False
        for line in (line for line in self._body() if '"' in line):
            for cell in line.rstrip("\n").split("\t"):
                opens |= cell.lstrip(" ").startswith('"')
                escaped |= '""' in cell and len(cell) > 2 and bool(_QUOTED_CELL.fullmatch(cell))
                stray |= not cell.lstrip(" ").startswith('"') and bool(_LONE_QUOTE.search(cell))
        if not opens or (plain_rows := self._count_rows(quoted=False)) is None:
            return True
        quoted_rows = self._count_rows(quoted=True)
        swallows_rows = len(self.header) > 1 and quoted_rows != plain_rows
        if not (stray or swallows_rows or quoted_rows is None):
            if not escaped and quoted_rows == plain_rows:
                tally.note("tables taken as quoted (data.quoted=false keeps the marks)", self.name)
            return True
        if escaped:
            raise LmkilnError(
                f"{self.name} is ambiguous: some cells are quoted as a spreadsheet does it, and "
                "others cannot be. Set data.quoted to true, or to false to keep every mark as text."
            )
        tally.note("tables taken as unquoted, with their quotation marks as text", self.name)
        return False


def _find_header(head: dict[int, str], name: str, wanted: str) -> tuple[int, str, list[str]]:
    """Return the header's line number, delimiter and cells. `head` has the first lines."""
    start, first = next(iter(head.items()))
    delimiters = "\t,;|" if format_of(name) == ".tsv" else ",;\t|"
    declared = first[4] if first.lower().startswith("sep=") and len(first) > 5 else ""
    found = []
    for number, line in head.items():
        for delimiter in declared + delimiters:
            cells = [x.replace('"', "") for x in next(csv.reader([line], delimiter=delimiter), [])]
            if find_column(cells, wanted) is not None:
                found.append((number, delimiter, cells))
                break
    if not found:
        for number, line in head.items():  # an Alpaca table may have a title above its header
            words = re.split(r'[,;\t|"\s]+', line.lower())[:12]
            if wanted == "auto" and {"instruction", "output"} <= set(words):
                raise not_documents(f"{name}, line {number}")
        cells = next(csv.reader([first], delimiter=max(delimiters, key=first.count)))
        raise no_column(cells, wanted, f"{name}, line {start}")
    # A title may itself be the word "Text". Then the header is the next such line, with more cells.
    title = len(found) > 1 and sum(map(bool, found[0][2])) == 1 and found[1][0] - found[0][0] <= 3
    return found[1] if title and sum(map(bool, found[1][2])) > 1 else found[0]
