"""The result of cleaning: a verdict on each document, and the text of those that were rewritten.

It is stored instead of a second copy of the text. Each source has `SPLIT.npy`, one byte a
document, and with a filter `SPLIT.parquet`, which is null where the text is unchanged.
"""

from collections.abc import Iterator
from enum import IntEnum
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.data.corpus.splits import MANIFEST, Split, read_groups, read_manifest, row_groups
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned

VERSION = 1


class Verdict(IntEnum):
    KEPT = 0
    FILTERED = 1
    CONTAMINATED = 2
    VALIDATION_COPY = 3
    DUPLICATE = 4
    NEAR_DUPLICATE = 5
    TEMPLATE = 6


REASONS = {
    Verdict.FILTERED: "by the filter",
    Verdict.CONTAMINATED: "for overlap with a task",
    Verdict.VALIDATION_COPY: "as near copies of validation text",
    Verdict.DUPLICATE: "as duplicates",
    Verdict.NEAR_DUPLICATE: "as near duplicates",
    Verdict.TEMPLATE: "from validation, for resembling much of the training text",
}
NOT_VALIDATED = (Verdict.FILTERED, Verdict.TEMPLATE)  # the others only exclude it from training


def read_summary(edits: Path | None) -> dict[str, Any]:
    """Return the summary of one source's cleaning, which is empty if it was not cleaned."""
    if edits is None or not (edits / MANIFEST).exists():
        return {}
    return read_versioned(edits / MANIFEST, VERSION)


def judged_groups(text: Path, edits: Path | None, split: Split) -> Iterator[list[tuple[str, int]]]:
    """Yield one source's documents as the filter left them, each with its verdict."""
    if edits is None or not (edits / f"{split}.npy").exists():
        yield from (list(zip(group, repeat(0))) for group in read_groups(text, split))
        return
    verdicts, rewritten = np.load(edits / f"{split}.npy"), edits / f"{split}.parquet"
    if len(verdicts) != read_manifest(text)[split]["documents"]:
        raise LmkilnError(f"{edits} was made from other text than {text}. `lmkiln run` remakes it.")
    changes = row_groups(rewritten) if rewritten.exists() else None
    for group in read_groups(text, split):
        if changes:
            group = [new or old for old, new in zip(group, next(changes), strict=True)]
        yield list(zip(group, verdicts[: len(group)].tolist(), strict=True))
        verdicts = verdicts[len(group) :]


def clean_groups(text: Path, edits: Path | None, split: Split) -> Iterator[list[str]]:
    """Yield one source's documents that cleaning kept, in lists of a few megabytes."""
    dropped = set(REASONS) if split == "train" else set(NOT_VALIDATED)
    for group in judged_groups(text, edits, split):
        if kept := [document for document, verdict in group if verdict not in dropped]:
            yield kept
