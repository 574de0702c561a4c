"""Cleaning's second pass, over the hashes alone: find duplicates and copies of validation text.

Duplicates are found within a source, so that one source cannot empty another. Copies of validation
text are found across all sources.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lmkiln.console import warn
from lmkiln.data.cleaning.hashing import Rows, first_matches
from lmkiln.data.cleaning.scan import DIGEST, SIGNATURE, Records
from lmkiln.data.corpus.edits import Verdict

NEAR = 0.7  # Jaccard similarity of five-word runs: about one word in thirty differs
NEAR_VALIDATION = 0.55  # lower, to allow for the estimate's error of 0.04
# A validation document is a template, as a log is, if it resembles that much of a source.
TEMPLATE_SHARE, TEMPLATE_COPIES = 0.1, 10


@dataclass(frozen=True)
class Scan:
    """One source's records and verdicts: `held` validation documents, then the training ones."""

    source: str
    records: Records
    verdicts: NDArray[np.uint8]
    held: int
    is_own: bool  # whether the user gave the validation text

    @property
    def signatures(self) -> Records:
        return self.records[:, SIGNATURE:]

    def validation(self) -> Rows:
        return np.flatnonzero(self.verdicts[: self.held] != Verdict.FILTERED)

    def training(self) -> Rows:
        return self.held + np.flatnonzero(self.verdicts[self.held :] == Verdict.KEPT)


def mark_duplicates(scan: Scan, *, near: bool) -> None:
    """Mark all but the first of each group of identical or similar training documents."""
    searches = [(Verdict.DUPLICATE, scan.records[:, DIGEST:SIGNATURE], 1.0)]
    searches += [(Verdict.NEAR_DUPLICATE, scan.signatures, NEAR)] * near
    for verdict, keys, threshold in searches:
        rows = scan.training()
        scan.verdicts[rows[first_matches(keys, rows, threshold) >= 0]] = verdict


def mark_validation_copies(scans: Sequence[Scan]) -> None:
    """Mark the training documents that resemble a validation document.

    A validation document that resembles over 10% of a source is removed from validation instead.
    Otherwise the model would never see that kind of text.
    """
    held_out = [scan.validation() for scan in scans]
    reference = np.concatenate(
        [x.signatures[rows] for x, rows in zip(scans, held_out, strict=True)]
    )
    groups = _similar_groups(reference)
    searched = [x for x in scans if len(x.records) > 2]  # one document, cut in two, is exempt
    copies, share = [], np.zeros(len(reference))  # the largest share that resembles each group
    for scan in searched:
        rows = scan.training()
        matches = first_matches(scan.signatures, rows, NEAR_VALIDATION, reference)
        counts = np.bincount(groups[matches[matches >= 0]], minlength=len(reference))
        share = np.maximum(share, counts * (counts >= TEMPLATE_COPIES) / max(1, len(rows)))
        copies.append(rows[matches >= 0])

    guarded, start = np.ones(len(reference), bool), 0
    for scan, rows in zip(scans, held_out, strict=True):
        own, start = slice(start, start + len(rows)), start + len(rows)
        # Tokenizing returns to training what validation does not need, unless it is marked.
        scan.verdicts[rows[np.bincount(groups)[groups[own]] > 1]] = Verdict.VALIDATION_COPY
        is_template = (share[groups[own]] > TEMPLATE_SHARE) & (not scan.is_own)
        if not is_template.all():
            scan.verdicts[rows[is_template]], guarded[own] = Verdict.TEMPLATE, ~is_template
        elif share[np.unique(groups[own])].sum() > 0.5:
            guarded[own] = False
            warn(
                f"The documents of {scan.source} are nearly all alike, so none can be held out "
                "that has no near copy in training. Its validation loss will be too low."
            )
    for scan, rows in zip(searched, copies, strict=True):
        matches = first_matches(scan.signatures, rows, NEAR_VALIDATION, reference[guarded])
        scan.verdicts[rows[matches >= 0]] = Verdict.VALIDATION_COPY


def _similar_groups(signatures: Records) -> Rows:
    """Label each document with the first of a chain of similar ones, which may be itself."""
    own = np.arange(len(signatures))
    earlier = first_matches(signatures, own, NEAR_VALIDATION)
    groups = np.where(earlier < 0, own, earlier)
    while not np.array_equal(groups, groups[groups]):
        groups = groups[groups]
    return groups
