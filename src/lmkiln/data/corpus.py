"""Text on disk: val.parquet and train.parquet, one document a row, and a manifest."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from lmkiln.console import say, size
from lmkiln.data.config import DataConfig
from lmkiln.data.sources import open_source
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, replacing_folder, write_versioned

VERSION = 1
# Text is measured before any tokenizer exists, so that every tokenizer is validated on the same.
VAL_BYTES_PER_TOKEN = 4  # typical of English
TRAIN_BYTES_PER_TOKEN = 6  # generous, so that tokenizing does not run short
ROW_GROUP_BYTES = 2**23

Split = Literal["train", "val"]


def download(config: DataConfig, folder: Path) -> None:
    """Keep the source's first documents for validation, and those after them for training."""
    documents = open_source(config.source)
    train_bytes = None if config.tokens == "all" else config.tokens * TRAIN_BYTES_PER_TOKEN
    with replacing_folder(folder) as new:
        val = _write(take(documents, config.val_tokens * VAL_BYTES_PER_TOKEN), new / "val.parquet")
        train = _write(take(documents, train_bytes), new / "train.parquet")
        if not train["documents"]:
            raise LmkilnError(
                f"data.val_tokens ({config.val_tokens:,}) takes all {size(val['bytes'])} of "
                f"{config.source} and leaves nothing to train on. Lower it."
            )
        manifest = {"source": config.source, "train": train, "val": val}
        write_versioned(new / "manifest.json", VERSION, manifest)
    for name, split in (("training", train), ("validation", val)):
        say(f"{config.source}: {split['documents']:,} {name} documents, {size(split['bytes'])}")


def take(documents: Iterator[str], n_bytes: int | None) -> Iterator[str]:
    """Whole documents, up to the one that reaches `n_bytes`. The rest stay in the iterator."""
    taken = 0
    for document in documents:
        yield document
        taken += len(document.encode())
        if n_bytes is not None and taken >= n_bytes:
            return


def _write(documents: Iterable[str], path: Path) -> dict[str, int]:
    schema, totals = pa.schema({"text": pa.large_string()}), {"documents": 0, "bytes": 0}
    remaining = iter(documents)
    with pq.ParquetWriter(path, schema, compression="zstd", write_statistics=False) as writer:
        while group := list(take(remaining, ROW_GROUP_BYTES)):
            writer.write_table(pa.table({"text": group}, schema))
            totals["documents"] += len(group)
            totals["bytes"] += sum(len(document.encode()) for document in group)
    return totals


def count_documents(folder: Path, split: Split) -> int:
    return int(read_versioned(folder / "manifest.json", VERSION)[split]["documents"])


def read_groups(folder: Path, split: Split) -> Iterator[list[str]]:
    """The split's documents, a few megabytes at a time."""
    read_versioned(folder / "manifest.json", VERSION)
    with pq.ParquetFile(folder / f"{split}.parquet") as file:
        for group in range(file.num_row_groups):
            yield file.read_row_group(group)["text"].to_pylist()
