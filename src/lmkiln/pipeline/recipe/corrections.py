"""The faults that lmkiln has corrected, and the recipes whose stored results each may have spoilt.

An entry makes those results stale, so add one only to correct a wrong result. A stage that runs
again and writes the same bytes leaves the later stages fresh. New mathematics gets a new key.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Correction:
    fault: str  # as users will be told
    applies: Callable[[Settings], object] = lambda settings: True


# A stage's first entry makes its revision 2, the next 3, and so on.
CORRECTIONS: dict[str, tuple[Correction, ...]] = {
    "evaluate": (
        Correction("val_bpb counted the loss of end-of-text tokens, which have no bytes"),
    ),
    "report": (Correction("its commands trained the demo where a file of yours was missing"),),
}


def corrections_of(stage: str, settings: Settings) -> dict[int, str]:
    """Return the faults that a recipe was open to, by the revision that corrected each."""
    numbered = enumerate(CORRECTIONS.get(stage, ()), start=2)
    return {revision: entry.fault for revision, entry in numbered if entry.applies(settings)}


def revision_of(stage: str, settings: Settings) -> int:
    return max(corrections_of(stage, settings), default=1)
