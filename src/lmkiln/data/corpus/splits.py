"""A corpus on disk: val.parquet and train.parquet, one document a row, and a manifest."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmkiln.console import count, detail, plural, progress, size
from lmkiln.data.config import VAL_TOKENS, SourceConfig
from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, write_versioned

VERSION = 2
MANIFEST = "manifest.json"
# Text is measured in bytes, since no tokenizer exists yet when it is fetched.
VAL_BYTES_PER_TOKEN = 4  # typical of English
MOST_BYTES_PER_TOKEN = 8  # as in Hindi or Russian, with a vocabulary of its own
TRAIN_BYTES_PER_TOKEN = 6  # generous, so that tokenizing does not run short
ROW_GROUP_BYTES = 2**23
LOOK_AHEAD_BYTES = 2**24  # for documents small enough to complete the validation split

SCHEMA = pa.schema({"text": pa.large_string()})

Split = Literal["train", "val"]


def wanted_bytes(config: SourceConfig) -> float:
    train = math.inf if config.tokens == "all" else config.tokens * TRAIN_BYTES_PER_TOKEN
    return train + config.held_out_tokens() * VAL_BYTES_PER_TOKEN


def _held_out_bytes(config: SourceConfig, available: float) -> int:
    """Return how much text to hold out. `spread` takes extra, up to a tenth of the source."""
    tokens = config.held_out_tokens(available / VAL_BYTES_PER_TOKEN)
    least, most = (tokens * n for n in (VAL_BYTES_PER_TOKEN, MOST_BYTES_PER_TOKEN))
    return int(max(least, min(most, available / 10))) if config.sampling == "spread" else least


def write_corpus(
    documents: Iterator[str],
    config: SourceConfig,
    available: float,
    folder: Path,
    tally: Tally,
    validation: Iterator[str] | None = None,
) -> dict[str, Any]:
    """Write both splits, and return their part of the manifest.

    `available` estimates the source's bytes. Without `validation`, the first documents are used.
    """
    passed_over: list[str] = []
    uncut: list[str] = []
    choice: dict[str, int] = {}  # how tokenizing is to treat the validation text
    if config.val_tokens == "auto" and available == math.inf:  # a function's documents may be few
        first = list(take(documents, enough := 10 * VAL_TOKENS * VAL_BYTES_PER_TOKEN))
        held = sum(len(document.encode()) for document in first)
        documents, available = chain(first, documents), held if held < enough else math.inf
    val_tokens = config.held_out_tokens(math.inf if validation else available / VAL_BYTES_PER_TOKEN)
    config = config.model_copy(update={"val_tokens": val_tokens})
    known = available if available < math.inf else 0
    val_bytes = _held_out_bytes(config, math.inf if validation else known)
    if validation and config.val_source != "none":
        held_out, choice = list(validation), {"own": True}
    else:
        held_out, too_large = split_validation(validation or documents, val_bytes)
        passed_over = [] if validation else too_large
        if held_out and passed_over:  # if a document was cut, its uncut copies must go too
            uncut = [held_out[-1] + passed_over[0]]
        if config.sampling == "spread":
            held_out = list(dict.fromkeys(held_out))
            choice = {"tokens": val_tokens, "spare": not validation}
    rest = _without({*held_out, *uncut}, chain(passed_over, documents), tally)
    train_bytes = wanted_bytes(config) - val_tokens * VAL_BYTES_PER_TOKEN
    val = _write(held_out, folder / "val.parquet", val_bytes, show=False)
    train = _write(take(rest, train_bytes), folder / "train.parquet", min(available, train_bytes))
    if not val["documents"]:
        tally.show()
        if config.val_source != "none":
            raise LmkilnError(f"data.val_source {config.val_source} holds no text.")
        why = "".join(f" There were {what}." for what, item in tally.items.items() if item.names)
        where = " in its validation split" if validation else ""
        raise LmkilnError(f"data.source {config.source} holds no text{where}.{why}")
    if validation and not train["documents"]:
        raise LmkilnError(f"data.source {config.source} holds only validation text.")
    if not train["documents"]:
        raise LmkilnError(
            f"data.val_tokens ({val_tokens:,}) takes all {size(val['bytes'])} of "
            f"{config.source} and leaves nothing to train on. Lower it, for instance to "
            f"{count(max(2, val['bytes'] // VAL_BYTES_PER_TOKEN // 10))}."
        )
    for name, split in (("training", train), ("validation", val)):
        documents_of = plural(split["documents"], f"{name} document")
        detail(f"{config.source}: {documents_of}, {size(split['bytes'])}")
    return {"kind": "text", "train": train, "val": val | choice}


def write_validation(documents: Iterator[str], source: str, folder: Path) -> dict[str, Any]:
    """Write the user's own validation text alone, and return its part of the manifest."""
    if not (val := _write(documents, folder / "val.parquet", 0, show=False))["documents"]:
        raise LmkilnError(f"data.val_source {source} holds no text.")
    detail(f"{source}: {plural(val['documents'], 'validation document')}, {size(val['bytes'])}")
    return val | {"own": True}


def split_validation(documents: Iterator[str], n_bytes: int) -> tuple[list[str], list[str]]:
    """Return the first whole documents of about `n_bytes`, and those skipped as too large.

    A document is cut, at the end of a line or word, only if whole ones give less than half.
    """
    held_out: list[str] = []
    passed_over: list[str] = []
    held = passed = 0
    for document in documents:
        if held + (length := len(document.encode())) <= 1.25 * n_bytes:
            held_out.append(document)
            held += length
        else:
            passed_over.append(document)
            passed += length
        if held >= n_bytes or passed >= LOOK_AHEAD_BYTES:
            break
    if held < n_bytes / 2 and passed_over:
        start = passed_over[0][:n_bytes].encode()[: n_bytes - held].decode(errors="ignore")
        cut = last_break(start)
        held_out.append(passed_over[0][:cut])
        passed_over[0] = passed_over[0][cut:]
    return held_out, list(filter(None, passed_over))


def last_break(text: str) -> int:
    """Return the last end of a line, or else of a word, in the second half of some text."""
    ends = (text.rfind(gap, len(text) // 2) + 1 for gap in "\n ")
    return next(filter(None, ends), max(1, len(text)))


def _without(held_out: set[str], documents: Iterator[str], tally: Tally) -> Iterator[str]:
    for number, document in enumerate(documents, start=1):
        if document in held_out:
            what = "copies of validation documents skipped"
            tally.note(what, f"training document {number:,}", len(document.encode()))
        else:
            yield document


def take(documents: Iterator[str], n_bytes: float) -> Iterator[str]:
    """Yield whole documents until they reach `n_bytes`. The rest stay in the iterator."""
    taken = 0
    for document in documents:
        yield document
        if (taken := taken + len(document.encode())) >= n_bytes:
            return


def _write(
    documents: Iterable[str], path: Path, expected: float, *, show: bool = True
) -> dict[str, int]:
    totals = {"documents": 0, "bytes": 0}
    remaining, total = iter(documents), max(2, int(min(expected, 2**62)))
    with (
        text_writer(path) as writer,
        progress("text", total, show=show and expected < math.inf) as report,
    ):
        while group := list(take(remaining, ROW_GROUP_BYTES)):
            write_group(writer, group)
            totals["documents"] += len(group)
            totals["bytes"] += sum(len(document.encode()) for document in group)
            report(min(total - 1, totals["bytes"]), size(totals["bytes"]))
        report(total, size(totals["bytes"]))
    return totals


def read_manifest(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / MANIFEST, VERSION)


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_versioned(folder / MANIFEST, VERSION, manifest)


def source_names(folder: Path, split: Split = "val") -> list[str]:
    """List the sources that have this split. Without a mixture there is one, named ""."""
    names = read_manifest(folder).get("sources", [""])
    return [name for name in names if split in read_manifest(folder / name)]


def text_file(folder: Path, split: Split) -> Path | None:
    """Return the file of one source's split, or None if that split is ready shards or absent."""
    return path if (path := folder / f"{split}.parquet").exists() else None


def read_groups(folder: Path, split: Split) -> Iterator[list[str]]:
    """Yield the split's documents in lists of a few megabytes; a mixture's, source by source."""
    for name in source_names(folder, split):
        if (path := text_file(folder / name, split)) is None:
            raise LmkilnError(
                "data.source holds tokens, not text, so no tokenizer can be trained on it. "
                "Set tokenizer.source to the one that made them."
            )
        yield from row_groups(path)


def row_groups(path: Path) -> Iterator[list[Any]]:
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            yield file.read_row_group(group)["text"].to_pylist()


def read_group(path: Path, group: int) -> list[str]:
    with pq.ParquetFile(path) as file:
        documents: list[str] = file.read_row_group(group, use_threads=False)["text"].to_pylist()
    return documents


def group_lengths(path: Path) -> list[int]:
    """Return the number of documents in each row group."""
    footer = pq.read_metadata(path)
    return [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]


def text_writer(path: Path) -> pq.ParquetWriter:
    options = {"compression": "zstd", "write_statistics": False, "use_dictionary": False}
    return pq.ParquetWriter(path, SCHEMA, **options)


def write_group(writer: pq.ParquetWriter, documents: Sequence[str | None]) -> None:
    # Built from buffers, since pyarrow imports pandas (slowly) when it is given Python objects.
    texts = [(document or "").encode() for document in documents]
    present = np.packbits([document is not None for document in documents], bitorder="little")
    buffers = present, np.cumsum([0, *map(len, texts)], dtype=np.int64), b"".join(texts)
    column = pa.Array.from_buffers(pa.large_string(), len(texts), [*map(pa.py_buffer, buffers)])
    writer.write_table(pa.Table.from_arrays([column], schema=SCHEMA), row_group_size=len(texts))
