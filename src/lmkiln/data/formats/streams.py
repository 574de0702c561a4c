"""From a file's bytes to its characters: compression, byte-order marks, encodings and line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from lmkiln.data.tally import Tally
from lmkiln.errors import LmkilnError

DOCUMENT_LIMIT = 2**28  # characters; also of a line, and of a whole .json file
EXPANSION_LIMIT, ALWAYS_ALLOWED = 200, 2**26  # text compresses about 3 times, and logs 20
CHUNK = 2**20

_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_MARKS = {  # UTF-32's little-endian mark starts like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_OTHER_SCRIPT = re.compile(rb"[\xc0-\xff]{5}")  # no Western word has five accents in a row


class _Bytes(io.RawIOBase):
    """A file's content, decompressed if its first bytes say so, whatever its name says."""

    def __init__(self, path: Path, name: str) -> None:
        with path.open("rb") as file:
            start = file.read(4)
        kind = next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), None)
        self.stream, self.name = pa.input_stream(path.open("rb"), compression=kind), name
        self.allowance = max(ALWAYS_ALLOWED, EXPANSION_LIMIT * path.stat().st_size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            length = int(self.stream.readinto(buffer))
        except OSError as error:
            raise LmkilnError(f"{self.name} is damaged or cut short: {error}") from None
        self.allowance -= length
        if self.allowance < 0:
            raise LmkilnError(
                f"{self.name} expands to more than {EXPANSION_LIMIT} times its size, which real "
                "text does not. If it is sound, decompress it first."
            )
        return length

    def close(self) -> None:
        self.stream.close()
        super().close()


def _chunks(path: Path, name: str) -> Iterator[bytes]:
    with io.BufferedReader(_Bytes(path, name), CHUNK) as file:
        while chunk := file.read(CHUNK):
            yield chunk


def open_text(path: Path, name: str, encoding: str, tally: Tally) -> TextIO:
    """With every line end as \\n. A mark in the file outranks `encoding`."""
    start = next(_chunks(path, name), b"")[:4096]
    if marked := next((code for mark, code in _MARKS.items() if start.startswith(mark)), None):
        encoding = marked
    elif encoding == "auto":
        encoding = _guess(path, name, start, tally)
    if line := _first_bad_line(path, name, encoding):
        raise _not_text(name, line, f"it is not {encoding}")
    return io.TextIOWrapper(io.BufferedReader(_Bytes(path, name), CHUNK), encoding)


def _guess(path: Path, name: str, start: bytes, tally: Tally) -> str:
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    if b"\0" in start:
        raise _not_text(name, start.count(b"\n", 0, start.index(0)) + 1, "it holds binary data")
    if not (line := _first_bad_line(path, name, "utf-8")):
        return "utf-8"
    for chunk in _chunks(path, name):
        if _UTF8_CHARACTER.search(chunk):
            raise _not_text(name, line, "it is not UTF-8, though other parts of the file are")
        if _OTHER_SCRIPT.search(chunk):
            raise _not_text(name, line, "it is neither UTF-8 nor Western text in Windows-1252")
    tally.note("files read as Windows-1252", name)
    return "cp1252"


def _first_bad_line(path: Path, name: str, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in _chunks(path, name):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    except UnicodeError:  # utf-16, named for a file that has no mark
        return line
    return None


def _not_text(name: str, line: int, cause: str) -> LmkilnError:
    return LmkilnError(
        f"{name}, line {line}: {cause}. Save it as UTF-8, or name its encoding in data.encoding."
    )


def lines(file: TextIO, name: str) -> Iterator[str]:
    """The file's lines, never holding more of one than the limit."""
    number = 0
    while line := file.readline(DOCUMENT_LIMIT + 1):
        number += 1
        require_size(len(line), f"{name}, line {number}")
        yield line


def require_size(length: int, where: str) -> None:
    if length > DOCUMENT_LIMIT:
        raise LmkilnError(
            f"{where}: a document may have at most {DOCUMENT_LIMIT:,} characters. Split it: into "
            "files, into JSON Lines, or in a .txt file with lines that hold only <|endoftext|>."
        )
