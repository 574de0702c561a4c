"""Tokens on disk, in llm.c's format: a header of 256 int32, then the ids."""

import hashlib
import mmap
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmkiln.data.config import OWN_VALIDATION, REPLAY
from lmkiln.data.corpus.local import SHARD_MAGIC
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, replacing_folder, write_versioned

VERSION = 3  # of the manifest, which lists shards, or a mixture's `sources`
SHARD_TOKENS = 100_000_000
HEADER_BYTES = 1024
FORMATS: dict[tuple[int, int], np.dtype[Any]] = {  # by magic number and version
    (SHARD_MAGIC[0], 1): np.dtype("<u2"),
    (SHARD_MAGIC[1], 7): np.dtype("<u4"),
}

Ids = NDArray[np.integer[Any]]


def write_shards(
    pieces: Iterable[Ids],
    folder: Path,
    vocab_size: int,
    tokenizer_hash: str,
    *,
    text_bytes: int | None = None,
    shard_tokens: int = SHARD_TOKENS,
) -> int:
    """Write the pieces as one stream, in the narrowest format that fits. Returns its length.

    `text_bytes` is the size of the text that its targets decode to, if that is known.
    """
    magic, dtype = next((m, d) for m, d in FORMATS.items() if vocab_size <= np.iinfo(d).max + 1)
    shards: dict[str, dict[str, Any]] = {}
    with replacing_folder(folder) as new:
        for index, ids in enumerate(_regroup(pieces, shard_tokens, dtype)):
            name = f"{folder.name}_{index:06d}.bin"
            header = np.zeros(HEADER_BYTES // 4, "<i4")
            header[:3] = (*magic, len(ids))
            with (new / name).open("wb") as file:
                file.write(header.data)
                file.write(ids.data)
            shards[name] = {"tokens": len(ids), "sha256": hashlib.sha256(ids.data).hexdigest()}
        manifest = {"tokenizer": tokenizer_hash, "text_bytes": text_bytes, "shards": shards}
        write_versioned(new / "manifest.json", VERSION, manifest)
    return sum(int(shard["tokens"]) for shard in shards.values())


def _manifest(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / "manifest.json", VERSION)


def record_cuts(folder: Path, cuts: dict[str, Any]) -> None:
    """Add a summary of the passages that were cut out of the shards' text."""
    manifest = _manifest(folder) | {"text_bytes": None, "cuts": cuts}
    write_versioned(folder / "manifest.json", VERSION, manifest)


def read_cuts(folder: Path) -> dict[str, Any]:
    return dict(_manifest(folder).get("cuts", {}))


def _regroup(pieces: Iterable[Ids], length: int, dtype: np.dtype[Any]) -> Iterator[Ids]:
    """Yield the ids in arrays of `length`. They share one buffer."""
    buffer, filled = np.empty(length, dtype), 0
    for piece in pieces:
        while len(piece):
            head, piece = piece[: length - filled], piece[length - filled :]
            buffer[filled : filled + len(head)] = head
            filled += len(head)
            if filled == length:
                yield buffer
                filled = 0
    if filled:
        yield buffer[:filled]


def open_shard(path: Path, name: str | None = None, *, scattered: bool = False) -> Ids:
    """Map a shard's ids into memory, after checking its header against its length."""
    name = name or str(path)
    if not path.is_file() or (n_bytes := path.stat().st_size) < HEADER_BYTES:
        raise LmkilnError(f"{name} is missing, or too short to be a shard.")
    magic, version, length = np.fromfile(path, "<i4", count=3).tolist()
    if (dtype := FORMATS.get((magic, version))) is None:
        raise LmkilnError(
            f"{name} is not an llm.c shard: it starts with {magic}, {version}. "
            "If it is nanoGPT's, without a header, name it train.bin or val.bin."
        )
    if n_bytes != HEADER_BYTES + length * dtype.itemsize:
        raise LmkilnError(
            f"{name} is damaged: its header counts {length:,} tokens, "
            f"and it holds {(n_bytes - HEADER_BYTES) // dtype.itemsize:,}."
        )
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if scattered:  # or else the system reads far around every window
        mapped.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapped, dtype, offset=HEADER_BYTES)


class TokenStream:
    """Shards read as one sequence, so nothing downstream depends on where they were cut."""

    def __init__(self, shards: Iterable[Ids], text_bytes: int | None = None) -> None:
        self.shards, self.text_bytes = list(shards), text_bytes
        self.starts = [0, *accumulate(map(len, self.shards))]

    def __len__(self) -> int:
        return self.starts[-1]

    def head(self, length: int) -> "TokenStream":
        """Return the stream of the first `length` ids."""
        pairs = zip(self.shards, self.starts, strict=False)
        return TokenStream(shard[: length - start] for shard, start in pairs if start < length)

    def read(self, start: int, length: int) -> Ids:
        """Read `length` ids from `start`, or fewer where the stream ends."""
        parts, index = [], bisect_right(self.starts, start) - 1
        while length and index < len(self.shards):
            offset = max(0, start - self.starts[index])
            parts.append(self.shards[index][offset : offset + length])
            length, index = length - len(parts[-1]), index + 1
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def open_stream(folder: Path, tokenizer_hash: str, *, scattered: bool = False) -> TokenStream:
    """Open a folder of shards as one stream. `scattered` is for reading in training's order."""
    manifest = _manifest(folder)
    if "sources" in manifest:
        raise LmkilnError(f"{folder} is a mixture. Open one of: {', '.join(manifest['sources'])}.")
    if manifest["tokenizer"] != tokenizer_hash:
        raise LmkilnError(
            f"The shards in {folder} were made by another tokenizer "
            f"({manifest['tokenizer'][:12]}, not {tokenizer_hash[:12]}). `lmkiln run` remakes them."
        )
    return TokenStream(
        (open_shard(folder / name, scattered=scattered) for name in manifest["shards"]),
        manifest["text_bytes"],
    )


def open_streams(
    folder: Path, tokenizer_hash: str, *, scattered: bool = False
) -> dict[str, TokenStream]:
    """Open each source of a mixture by name. Without a mixture there is one, named ""."""
    names = _manifest(folder).get("sources", [""])
    return {name: open_stream(folder / name, tokenizer_hash, scattered=scattered) for name in names}


def stored_lengths(folder: Path) -> dict[str, int]:
    """Return each source's tokens, from the manifests alone."""
    names = _manifest(folder).get("sources", [""])
    manifests = {n: _manifest(folder / n) for n in names}
    return {n: sum(x["tokens"] for x in own["shards"].values()) for n, own in manifests.items()}


def starts_with(stream: TokenStream, manifest: dict[str, Any]) -> bool:
    """Return whether a stream begins with the ids of the shards that a manifest lists."""
    start = 0
    for shard in manifest["shards"].values():
        if start + shard["tokens"] > len(stream):
            return False
        if hashlib.sha256(stream.read(start, shard["tokens"]).data).hexdigest() != shard["sha256"]:
            return False
        start += shard["tokens"]
    return True


def validated_on(names: Iterable[str]) -> list[str]:
    """Return the validation streams that a run's loss is over: the user's own, or else all.

    General text that is only replayed never counts, so runs with and without it compare.
    """
    names = [name for name in names if name != REPLAY]
    return [OWN_VALIDATION] if OWN_VALIDATION in names else names
