"""Read a hub data set's documents: from its start, or spread over its files and row groups.

The files and the seed fix the order, so a larger budget continues where a smaller one ended.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq
from xxhash import xxh3_64_intdigest

from lmkiln.data.config import SourceConfig
from lmkiln.data.corpus.layout import ARCHIVE_FORMATS, COMPRESSIONS
from lmkiln.data.corpus.local import Files, by_split
from lmkiln.data.corpus.shuffle import shuffled
from lmkiln.data.corpus.splits import MOST_BYTES_PER_TOKEN
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.formats.archives import unpacked
from lmkiln.data.formats.documents import checked, joined
from lmkiln.data.hub.listing import HubFile
from lmkiln.data.hub.transfer import RowGroups, fetch_whole

CONNECTIONS = 8
REQUEST_BYTES = 2**26  # of text, at most. The hub allows 3,000 requests in 5 minutes.
GROWTH = 16  # when spreading, a request is this many times smaller than all before it
OPEN_FILES = 64  # files that take turns when spreading; each holds its footer in memory
FIRST_PARTS, FIRST_BYTES = 16, 2**26  # validation is drawn from that many parts, or that much text

Reader = Callable[[Files], Iterator[str]]  # of whole files


@dataclass(frozen=True)
class Part:
    """A file, or some neighbouring row groups."""

    names: list[str]
    fetch: Callable[[], list[Path]]  # a file for each name


def read_documents(
    files: list[HubFile],
    config: SourceConfig,
    wanted_bytes: float,
    downloads: Path,
    tally: Tally,
    read: Reader,
) -> Generator[str, None, None]:
    """Yield the files' documents, fetched in parallel up to `wanted_bytes` and then on demand."""
    parts = _Parts(config, wanted_bytes, downloads)
    if config.sampling == "head":
        yield from _read((part for file in files for part in parts.of(file)), parts, tally, read)
        return
    spread, first = parts.in_turns(files), []
    for part in spread:
        first.append(part)
        enough = parts.listed >= 2 * MOST_BYTES_PER_TOKEN * config.held_out_tokens()
        if enough and (len(first) >= FIRST_PARTS or parts.listed >= FIRST_BYTES):
            break
    downloads.mkdir(parents=True, exist_ok=True)
    with shuffled(
        _read(iter(first), parts, tally, read, whole=True), config.seed, downloads
    ) as shuffle:
        yield from shuffle
    yield from _read(spread, parts, tally, read)


def spread_order(length: int, seed: int) -> list[int]:
    """Order range(length) so that any first few lie far apart: by halves, quarters and so on."""
    bits, offset = (length - 1).bit_length(), xxh3_64_intdigest(b"", seed)
    reversals = (int(f"{n:0{bits}b}"[::-1], 2) for n in range(2**bits))
    return list(dict.fromkeys((offset + (n * length >> bits)) % length for n in reversals))[:length]


class _Parts:
    """Cuts files into parts, each sized by how much was listed before it."""

    def __init__(self, config: SourceConfig, wanted_bytes: float, downloads: Path) -> None:
        self.config, self.wanted_bytes, self.downloads = config, wanted_bytes, downloads
        self.listed = 0  # bytes of text in the parts so far

    def in_turns(self, files: list[HubFile]) -> Iterator[Part]:
        waiting = (self.of(files[n]) for n in spread_order(len(files), self.config.seed))
        turns = deque(islice(waiting, OPEN_FILES))
        while turns:
            if part := next(turns[0], None):
                yield part
                turns.rotate(-1)
            else:
                turns.popleft()
                turns.extend(islice(waiting, 1))

    def of(self, file: HubFile) -> Iterator[Part]:
        name = file.path.lower()
        if not name.endswith(".parquet"):
            is_compressed = name.endswith((*COMPRESSIONS, *ARCHIVE_FORMATS))
            self.listed += file.size * (3 if is_compressed else 1)
            yield Part([file.path], lambda: [fetch_whole(file, self.downloads)])
            return
        groups = RowGroups(file, self.config, self.downloads)
        left, spreads = set(range(len(groups.spans))), self.config.sampling == "spread"
        seed = xxh3_64_intdigest(name.encode(), self.config.seed)
        for first in spread_order(len(left), seed) if spreads and left else sorted(left):
            if first not in left:
                continue
            room = self.listed / GROWTH if spreads else self.wanted_bytes - self.listed
            end, text = first + 1, groups.text_bytes[first]
            while text < min(room, REQUEST_BYTES) and end in left and groups.joins_previous(end):
                end, text = end + 1, text + groups.text_bytes[end]
            left -= set(range(first, end))
            self.listed += text
            names = [f"{file.path}, row group {group}" for group in range(first, end)]
            yield Part(names, partial(groups.fetch, range(first, end)))


def _read(
    parts: Iterator[Part], state: _Parts, tally: Tally, read: Reader, *, whole: bool = False
) -> Iterator[str]:
    """Yield the parts' documents. They are prefetched up to the budget, or all if `whole`."""
    queue: deque[tuple[Part, Future[list[Path]]]] = deque()
    pool = ThreadPoolExecutor(CONNECTIONS)
    try:
        while True:
            while not queue or (
                (whole or state.listed < state.wanted_bytes) and len(queue) < 2 * CONNECTIONS
            ):
                if (part := next(parts, None)) is None:
                    break
                queue.append((part, pool.submit(part.fetch)))
            if not queue:
                return
            part, fetched = queue.popleft()
            for name, path in zip(part.names, fetched.result(), strict=True):
                if path.suffix == ".group":
                    columns = pq.read_table(path, page_checksum_verification=True).to_pydict()
                    rows = zip(*columns.values(), strict=True)
                    yield from checked(((joined(row), name) for row in rows), tally)
                else:
                    with unpacked({name: path}, path.parent, tally) as files:
                        yield from read(by_split(files, tally)[0])
    finally:
        pool.shutdown(cancel_futures=True)
