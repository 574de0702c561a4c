"""Extract the text of documents, pages and crawls: in several processes, and each file once."""

import hashlib
import io
import json
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from itertools import chain, groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import pyarrow as pa
from xxhash import xxh3_128

from lmkiln.console import progress
from lmkiln.data.corpus.layout import BINARY_DOCUMENTS
from lmkiln.data.corpus.tally import Tally, Unreadable
from lmkiln.data.formats.streams import TextFile, open_bytes
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, replacing
from lmkiln.processes import worker_pool

if TYPE_CHECKING:
    from lmkiln.data.formats.crawls import Page

EXTRACTED = (*BINARY_DOCUMENTS, ".html", ".warc")  # kinds of file
VERSION = 1  # of the cached text. Raise it whenever a file would give other text
LIBRARIES = ("fastwarc", "mammoth", "pypdfium2", "python-pptx", "resiliparse")
JOB_BYTES = 2**20  # of a crawl's pages
AHEAD = 8  # jobs for each worker, so that a long one leaves none idle
CRASHED = "documents skipped because their reader crashed or ran out of memory"


class Piece(NamedTuple):
    """Some of a file's documents. The tally's places lack its name, which may change."""

    texts: list[str]
    tally: Tally


Job = Callable[[], Piece]
Key = TypeVar("Key")


@dataclass(frozen=True)
class Extraction:
    folder: Path | None = None  # keeps each file's text under the hash of its content
    workers: int = 0  # processes; with none, this one does the work

    def pieces(
        self, files: Mapping[str, Path], kinds: Mapping[str, str], encoding: str
    ) -> Generator[Iterator[Piece], None, None]:
        """Yield the pieces of each file of an EXTRACTED kind, in order."""
        names = [name for name in files if kinds[name] in EXTRACTED]

        def jobs() -> Iterator[tuple[tuple[int, Path | None], Job | None]]:
            for index, name in enumerate(names):
                stored = self._stored(files[name], kinds[name], encoding)
                is_new = not (stored and _is_whole(stored))
                for job in _jobs(files[name], name, kinds[name], encoding) if is_new else [None]:
                    yield (index, stored), job

        with progress("documents", len(names), show=self.workers > 0 < len(names)) as report:
            for (index, stored), done in groupby(_in_order(jobs(), self.workers), lambda x: x[0]):
                report(index + 1, f"{index + 1:,} of {len(names):,} files")
                pieces = (piece for _, piece in done if piece)
                yield _keeping(pieces, stored) if stored else pieces

    def _stored(self, path: Path, kind: str, encoding: str) -> Path | None:
        if self.folder is None:
            return None
        with path.open("rb") as file:
            content = hashlib.file_digest(file, xxh3_128).hexdigest()
        return self.folder / f"{digest([content, kind, encoding, _versions()])[:32]}.jsonl.zst"


@cache
def _versions() -> list[object]:
    return [VERSION, *map(version, LIBRARIES)]


def _jobs(path: Path, name: str, kind: str, encoding: str) -> Iterator[Job]:
    """Yield at least one job. A crawl is read here, and its pages are shared out."""
    if kind != ".warc":
        yield partial(_document, path, name, kind, encoding)
        return
    from lmkiln.data.formats.crawls import crawled_pages

    pages, n_bytes, tally = [], 0, Tally()
    for page in crawled_pages(path, tally):
        pages.append(page)
        if (n_bytes := n_bytes + len(page.content)) >= JOB_BYTES:
            yield partial(_pages, pages, Tally())
            pages, n_bytes = [], 0
    yield partial(_pages, pages, tally)


def _pages(pages: list["Page"], tally: Tally) -> Piece:
    return Piece([page.text() for page in pages], tally)


def _document(path: Path, name: str, kind: str, encoding: str) -> Piece:
    tally = Tally()
    try:
        if text := _text(path, name, kind, encoding, tally):
            return Piece([text], tally)
        tally.name("documents and pages with no text of their own skipped", "")
    except Unreadable as reason:
        tally.name(str(reason), "")
    except (ImportError, MemoryError):  # no fault of the file's
        raise
    except Exception as error:  # each library has its own
        cause = str(error).replace(name, "") if isinstance(error, LmkilnError) else ""
        tally.name(f"damaged files skipped, or not really {kind}", cause)
    return Piece([], tally)


def _text(path: Path, name: str, kind: str, encoding: str, tally: Tally) -> str:
    from lmkiln.data.formats import office, pages, pdf

    if kind == ".html":
        return pages.page_text(TextFile.detect(path, name, encoding, Tally()).read())
    with open_bytes(path, name) as file:
        content = file.read()
    if kind == ".pdf":
        return pdf.pdf_text(content, tally)
    readers = {".docx": office.docx_text, ".pptx": office.pptx_text, ".epub": office.epub_text}
    return readers[kind](content)


def _in_order(
    jobs: Iterable[tuple[Key, Job | None]], workers: int
) -> Iterator[tuple[Key, Piece | None]]:
    """Run the jobs side by side, and yield their results in order, with few in memory."""
    if not workers:
        yield from ((key, job and job()) for key, job in jobs)
        return
    pending: deque[tuple[Key, Job | None, Future[Piece] | None]] = deque()
    pool, remaining = worker_pool(workers), iter(jobs)
    try:
        while True:
            for key, job in islice(remaining, AHEAD * workers - len(pending)):
                pending.append((key, job, job and _submit(pool, job)))
            if not pending:
                return
            key, job, future = pending.popleft()
            try:
                piece = future.result() if future else None
            except BrokenProcessPool:  # any of the pending jobs may have caused it
                piece, pool = job and _alone(job), worker_pool(workers)
                pending = deque((k, x, x and _submit(pool, x)) for k, x, _ in pending)
            yield key, piece
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _submit(pool: Executor, job: Job) -> Future[Piece]:
    """Submit a job. If the pool has just broken, its future says so like the others."""
    try:
        return pool.submit(job)
    except BrokenProcessPool as error:
        (failed := Future[Piece]()).set_exception(error)
        return failed


def _alone(job: Job) -> Piece:
    with worker_pool(1) as pool:
        pool.submit(int).result()  # a process that cannot even start says nothing of the file
        try:
            return pool.submit(job).result()
        except BrokenProcessPool:
            (tally := Tally()).name(CRASHED, "")
            return Piece([], tally)


def _is_whole(stored: Path) -> bool:
    """Return whether a stored text is there, and was not cut short by a power cut."""
    with suppress(OSError), pa.input_stream(stored) as file:
        return sum(map(len, iter(partial(file.read, 2**20), b""))) > 0
    return False


def _keeping(pieces: Iterator[Piece], stored: Path) -> Iterator[Piece]:
    """Yield a file's new pieces and store them, or if there are none, yield those stored."""
    if (first := next(pieces, None)) is None:
        with io.BufferedReader(pa.input_stream(stored)) as lines:
            yield from (Piece(texts, Tally.load(notes)) for texts, notes in map(json.loads, lines))
        return
    crashed = False
    with replacing(stored) as new, pa.output_stream(new, "zstd") as file:
        for piece in chain([first], pieces):
            file.write(json.dumps([piece.texts, piece.tally.dump()]).encode() + b"\n")
            crashed |= CRASHED in piece.tally.items
            yield piece
    if crashed:  # with more memory, it may succeed
        stored.unlink()
