"""Fetch from the hub: whole files that resume, and the text column of parquet row groups."""

import hashlib
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
from fsspec.spec import AbstractBufferedFile  # type: ignore[import-untyped]
from huggingface_hub import hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from lmkiln.data.config import SourceConfig
from lmkiln.data.corpus.layout import RECORD_FORMATS
from lmkiln.data.formats.records import require_column
from lmkiln.data.hub.failures import TRIES, hub_errors, with_retries
from lmkiln.data.hub.listing import HubFile, list_files
from lmkiln.drive import discard
from lmkiln.files import replacing, write_bytes

PART_BYTES = 2**24
SMALL_GAP = 2**18  # bytes of other columns that cost less than a request does


class Corrupt(Exception):
    """What arrived is not what was asked for."""


def fetch_range(file: HubFile, start: int, end: int) -> bytes:
    """Fetch a range of bytes. If the server keeps sending the whole file, read up to the range.

    HfFileSystem is not used, since it takes any answer for the range that it asked for.
    """
    url = hf_hub_url(file.repository, file.path, repo_type="dataset", revision=file.commit)
    headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    headers |= build_hf_headers()
    for attempt in range(1, TRIES + 1):
        with get_session().stream("GET", url, headers=headers) as response:
            if response.is_error:
                response.read()  # the client's error quotes the body
            hf_raise_for_status(response)
            if response.headers.get("Content-Range", "").startswith(f"bytes {start}-{end - 1}/"):
                position = start
            elif response.status_code == 200 and (attempt == TRIES or start == 0):
                position = 0
            else:
                continue
            content = bytearray()
            for chunk in response.iter_bytes():
                content += chunk[max(0, start - position) : end - position]
                if (position := position + len(chunk)) > end:
                    break
        if len(content) != end - start:
            raise Corrupt(f"{file.path} was cut short")
        return bytes(content)
    raise Corrupt(f"the server ignored the range of {file.path}")


def fetch_records(
    config: SourceConfig, downloads: Path, remedy: str, section: str = "data"
) -> Iterator[tuple[str, Path]]:
    """Yield the names and copies of a split's files of records. Each is fetched when reached."""
    assert config.repository
    with hub_errors(config.repository, remedy, section):
        for file in list_files(config, config.repository, section, RECORD_FORMATS):
            yield file.path, fetch_whole(file, downloads)


def fetch_whole(file: HubFile, downloads: Path) -> Path:
    """Fetch a file in parts that survive an interruption, and check it against the hub's hash."""
    if (target := file.local_copy(downloads)).exists():
        return target
    folder = target.with_name(f"{target.name}.parts")
    parts = {start: folder / str(start) for start in range(0, file.size, PART_BYTES)}

    def fetch_part(start: int) -> bool:
        """Fetch one part, and return whether it differs from the stored one."""
        end, path = min(file.size, start + PART_BYTES), parts[start]
        content = with_retries(partial(fetch_range, file, start, end), connected=True)
        changed = not path.exists() or path.read_bytes() != content
        write_bytes(path, content)
        return changed

    for start, path in parts.items():
        if not path.exists():
            fetch_part(start)
    suspects = iter([*parts, *parts])
    while not _hash_matches(file, list(parts.values())):
        if not any(map(fetch_part, suspects)):  # stops at the first part that was wrong
            shutil.rmtree(folder, ignore_errors=True)
            raise Corrupt(f"{file.path} never arrives with the hash that the hub lists")
    with replacing(target) as new, new.open("wb") as whole:
        whole.writelines(path.read_bytes() for path in parts.values())
    discard(folder)
    shutil.rmtree(folder, ignore_errors=True)
    return target


def _hash_matches(file: HubFile, parts: list[Path]) -> bool:
    is_git_hash = len(file.digest) == 40
    digest = hashlib.sha1(f"blob {file.size}\0".encode()) if is_git_hash else hashlib.sha256()
    for path in parts:
        digest.update(path.read_bytes())
    return digest.hexdigest() == file.digest


class _RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """A hub file for pyarrow to seek in. The range `ahead` is fetched at once, in one request."""

    def __init__(self, file: HubFile, twice: bool, ahead: range = range(0)) -> None:
        super().__init__(None, file.path, size=file.size, cache_type="none")
        self.file, self.twice, self.ahead = file, twice, ahead
        self.held = self._download(ahead.start, ahead.stop) if ahead else b""

    def _fetch_range(self, start: int, end: int) -> bytes:
        end = min(end, self.file.size)
        if self.ahead.start <= start and end <= self.ahead.stop:
            return self.held[start - self.ahead.start : end - self.ahead.start]
        return self._download(start, end)

    def _download(self, start: int, end: int) -> bytes:
        content = fetch_range(self.file, start, end)
        if self.twice and content != fetch_range(self.file, start, end):
            raise Corrupt(f"two downloads of {self.file.path} differ")
        return content


class RowGroups:
    """The text columns of a parquet file, fetched and kept by row group."""

    def __init__(self, file: HubFile, config: SourceConfig, downloads: Path) -> None:
        self.file, self.twice = file, config.read_twice
        self.footer = footer = with_retries(
            lambda: pq.read_metadata(_RemoteFile(file, self.twice)), connected=True
        )
        names = footer.schema.to_arrow_schema().names
        self.columns = [require_column(names, x, file.path) for x in config.text_columns]
        column_hash = hashlib.sha256("\n".join(self.columns).encode()).hexdigest()[:8]
        self.folder = file.local_copy(downloads).with_suffix(f".{column_hash}")
        self.text_bytes: list[int] = []
        self.spans: list[range] = []  # where each group's text lies in the file
        for group in map(footer.row_group, range(footer.num_row_groups)):
            chunks = [group.column(n) for n in range(footer.num_columns)]
            # A nested column has no chunk of its own name. It is refused once it is read.
            own = [c for c in chunks if c.path_in_schema in self.columns] or chunks[:1]
            offsets = ((c.dictionary_page_offset, c.data_page_offset) for c in own)
            starts = [min(filter(None, pair), default=0) for pair in offsets]
            stops = (x + c.total_compressed_size for x, c in zip(starts, own, strict=True))
            self.text_bytes.append(sum(c.total_uncompressed_size for c in own))
            self.spans.append(range(min(starts), max(stops)))

    def joins_previous(self, group: int) -> bool:
        """Return whether one request for a group and the one before would waste little."""
        gap = self.spans[group].start - self.spans[group - 1].stop
        return 0 <= gap <= max(SMALL_GAP, len(self.spans[group]) // 2)

    def path(self, group: int) -> Path:
        return self.folder / f"{group}.group"

    def fetch(self, groups: range) -> list[Path]:
        """Fetch some neighbouring groups in one request, leaving out those already on disk."""

        def attempt() -> None:
            if not (missing := [group for group in groups if not self.path(group).exists()]):
                return
            span = range(self.spans[missing[0]].start, self.spans[missing[-1]].stop)
            reader = _RemoteFile(self.file, self.twice, span if missing[1:] else range(0))
            source = pq.ParquetFile(
                reader, metadata=self.footer, pre_buffer=False, page_checksum_verification=True
            )
            for group in missing:
                table = source.read_row_group(group, self.columns, use_threads=False)
                table.validate(full=True)  # that it is UTF-8
                with replacing(self.path(group)) as new:
                    pq.write_table(table, new, compression="zstd", write_page_checksum=True)

        with_retries(attempt, connected=True)
        return list(map(self.path, groups))
