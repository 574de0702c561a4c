"""From a file's bytes to its text: compression, byte-order marks, encodings and line ends."""

import codecs
import io
import lzma
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, TextIO

import pyarrow as pa

from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError
from lmkiln.files import detect_encoding

DOCUMENT_LIMIT = 2**28  # characters; also of a line, and of a whole .json file
EXPANSION_LIMIT, ALWAYS_ALLOWED = 200, 2**26  # text compresses about 3 times, and logs 20
CHUNK = 2**20
CODECS = ("gzip", "zstd", "xz", "bz2", "lz4")
WITH_BOM = ("UTF-8-SIG", "UTF-16", "UTF-32")  # as chardet names a file with a byte-order mark


class NotText(LmkilnError):
    """A file is binary."""


@dataclass(frozen=True)
class TextFile:
    """A file that is known to be valid in its encoding. Every line end is read as \\n."""

    path: Path
    name: str
    encoding: str

    @classmethod
    def detect(cls, path: Path, name: str, encoding: str, tally: Tally) -> Self:
        """Find a file's encoding. `encoding` is the user's, for files that are not Unicode."""
        non_ascii = (chunk for chunk in _chunks(path, name) if not chunk.isascii())
        sample = next(non_ascii, None) or next(_chunks(path, name), b"")
        found = (guess := detect_encoding(sample, _chunks(path, name))) or "utf-8"
        is_utf8 = found.upper().startswith("UTF-8")
        if encoding == "auto" or found in WITH_BOM:
            encoding = found
            if not is_utf8:
                tally.note(f"files read as {encoding}", name)
        elif is_utf8 and not sample.isascii() and not _first_bad_line(path, name, found):
            encoding = found
        if line := _first_bad_line(path, name, encoding):
            raise (LmkilnError if guess else NotText)(
                f"{name}, line {line}: it is not {encoding}. Fix that line. If the whole file has "
                "another encoding, save it as UTF-8, or set data.encoding, for example to cp1252."
            )
        return cls(path, name, encoding)

    def open(self) -> TextIO:
        return io.TextIOWrapper(open_bytes(self.path, self.name), self.encoding)

    def read(self) -> str:
        with self.open() as file:
            text = file.read(DOCUMENT_LIMIT + 1)
        require_size(len(text), self.name)
        return text

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(partial(file.readline, DOCUMENT_LIMIT + 1), ""), 1):
                require_size(len(line), f"{self.name}, line {number}")
                yield line


def require_size(length: int, where: str) -> None:
    if length > DOCUMENT_LIMIT:
        raise LmkilnError(
            f"{where}: a document may have at most {DOCUMENT_LIMIT:,} characters. Split it: into "
            "files, into JSON Lines, or in a .txt file with lines that hold only <|endoftext|>."
        )


def open_bytes(path: Path, name: str, buffer: int = CHUNK) -> io.BufferedReader:
    return io.BufferedReader(_Bytes(path, name), buffer)


def allowed_bytes(compressed: int) -> int:
    return max(ALWAYS_ALLOWED, EXPANSION_LIMIT * compressed)


def _compression(path: Path) -> str | None:
    """Name a file's compression. `datasets` only detects it: its zstd accepts a truncated file."""
    with path.open("rb") as file:
        start = file.read(512)
    is_text = b"\0" not in start and start.decode(errors="replace").count("\ufffd") < 9
    if is_text or start.startswith((b"%PDF", b"PK")):  # skip a two-second import
        return None
    from datasets.utils.extract import Extractor

    return next((kind for kind in CODECS if Extractor.extractors[kind].is_extractable(path)), None)


class _Bytes(io.RawIOBase):
    """A file's content, decompressed if its first bytes say so, whatever its name says."""

    def __init__(self, path: Path, name: str) -> None:
        self.file, self.name = path.open("rb"), name
        kind = _compression(path)
        decompressed = lzma.LZMAFile if kind == "xz" else partial(pa.input_stream, compression=kind)
        self.stream = decompressed(self.file)
        self.allowance = allowed_bytes(path.stat().st_size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            length = int(self.stream.readinto(buffer))
        except Exception as error:  # each codec has its own
            raise LmkilnError(f"{self.name} is damaged or cut short: {error}") from None
        self.allowance -= length
        if self.allowance < 0:
            raise LmkilnError(
                f"{self.name} expands to more than {EXPANSION_LIMIT} times its size, which real "
                "text does not. If the file is valid, decompress it first."
            )
        return length

    def close(self) -> None:
        self.stream.close()
        self.file.close()
        super().close()


def _chunks(path: Path, name: str) -> Iterator[bytes]:
    with open_bytes(path, name) as file:
        while chunk := file.read(CHUNK):
            yield chunk


def _first_bad_line(path: Path, name: str, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in _chunks(path, name):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    except UnicodeError:  # the user named utf-16, and the file has no byte-order mark
        return line
    return None
