"""Cleaning's first pass, over each document alone: filter it, check it against tasks, hash it."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lmkiln.data.cleaning.hashing import BANDS, Hashes, Ngrams, ngrams, signatures, words_of
from lmkiln.data.config import DataConfig
from lmkiln.data.corpus.edits import Verdict
from lmkiln.data.corpus.splits import read_group
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.formats.documents import checked
from lmkiln.errors import LmkilnError
from lmkiln.plugins.plugin import Plugin, explaining_errors
from lmkiln.processes import worker_pool

TASK_WORDS = 13  # in a row, as for GPT-3
BATCH = 2**18  # characters
# A document's record is a row of 64-bit numbers. Without deduplication it ends before DIGEST.
VERDICT, BYTES, DIGEST, SIGNATURE = 0, 1, 2, 3

Records = NDArray[np.uint64]
Scanned = tuple[Records, list[str | None]]  # and the new text of each document that has one
Group = tuple[Path, int, bool]  # a file, a row group of it, and whether the filter applies


def task_ngrams(wordings: Sequence[str]) -> Hashes:
    return np.unique(ngrams(words_of(wordings), TASK_WORDS).hashes)


@dataclass
class Scanner:
    config: DataConfig
    plugin: Plugin | None
    task_hashes: Hashes  # sorted

    @property
    def width(self) -> int:
        return DIGEST if self.config.dedup == "none" else SIGNATURE + BANDS

    def scan(self, path: Path, group: int, filtered: bool) -> Scanned:
        documents = read_group(path, group)
        records = np.zeros((len(documents), self.width), np.uint64)
        rewritten: list[str | None] = [None] * len(documents)
        for row, document in enumerate(documents if self.plugin and filtered else ()):
            if (text := self._filter(document)) is None:
                records[row, VERDICT] = Verdict.FILTERED
            elif text != document:
                documents[row] = rewritten[row] = text
        records[:, BYTES] = [len(document.encode()) for document in documents]
        if self.width > DIGEST or len(self.task_hashes):
            batches = np.cumsum(records[:, BYTES]) // BATCH
            for rows in np.split(np.arange(len(documents)), np.flatnonzero(np.diff(batches)) + 1):
                part = slice(rows[0], rows[-1] + 1)
                self._fingerprint(documents[part], records[part])
        return records, rewritten

    def _fingerprint(self, documents: list[str], records: Records) -> None:
        words = words_of(documents)
        if len(self.task_hashes):
            overlaps = self._overlapping(ngrams(words, TASK_WORDS))
            records[overlaps[records[overlaps, VERDICT] == 0], VERDICT] = Verdict.CONTAMINATED
        if self.width > DIGEST:
            records[:, DIGEST] = [xxh3_64_intdigest(document.encode()) for document in documents]
            records[:, SIGNATURE:] = signatures(words, records[:, DIGEST])

    def _overlapping(self, runs: Ngrams) -> NDArray[np.int64]:
        """Return the documents that share an n-gram with a task."""
        likely = np.flatnonzero(self._task_prefixes[runs.hashes >> np.uint64(40)])
        places = np.searchsorted(self.task_hashes, runs.hashes[likely]) % len(self.task_hashes)
        found = likely[self.task_hashes[places] == runs.hashes[likely]]
        return np.asarray(np.searchsorted(runs.offsets[1:], found, side="right"))

    @cached_property
    def _task_prefixes(self) -> NDArray[np.bool_]:
        """Whether any task's hash starts with those 24 bits. It avoids most of the searches."""
        present = np.zeros(2**24, bool)
        present[self.task_hashes >> np.uint64(40)] = True
        return present

    @cached_property
    def _function(self) -> Callable[[str], Any]:
        assert self.plugin
        function, config = self.plugin.load(), self.plugin.config({})
        parameters = inspect.signature(function).parameters
        return (lambda text: function(text, config=config)) if "config" in parameters else function

    def _filter(self, document: str) -> str | None:
        """Return the text that the user's filter leaves, if any."""
        answer = self._function(document)
        if isinstance(answer, str):
            return next(checked([(answer, self.config.filter)], Tally()), None)
        if answer is None or isinstance(answer, bool | np.bool_):
            return document if answer else None
        raise LmkilnError(
            f"{self.config.filter} returned {repr(answer)[:40]}. A filter returns True to keep a "
            "document, False or None to drop it, or its new text."
        )


def scan_groups(scanner: Scanner, groups: Sequence[Group], workers: int) -> Iterator[Scanned]:
    """Scan row groups in several processes, and yield the results in order, with few in memory."""
    if min(workers, len(groups)) < 2:
        yield from (scanner.scan(*group) for group in groups)
        return
    pending: deque[Future[Scanned]] = deque()
    pool = worker_pool(workers, partial(_start_worker, scanner))
    try:
        for group in groups:
            pending.append(pool.submit(_scan_in_worker, group))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise LmkilnError(
            "A process that cleans text has died. It ran out of memory, or data.filter ended it."
        ) from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


_worker: list[Scanner] = []  # in a worker, its one scanner


def _start_worker(scanner: Scanner) -> None:
    _worker.append(scanner)


def _scan_in_worker(group: Group) -> Scanned:
    with explaining_errors():  # here, where the traceback has the user's lines
        return _worker[0].scan(*group)
