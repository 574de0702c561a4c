"""The faults that lmkiln has corrected, and the recipes whose stored results each may have spoilt.

An entry makes those results stale, so add one only to correct a wrong result. A stage that runs
again and writes the same bytes leaves the later stages fresh. New mathematics gets a new key.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lmkiln.data.config import DataConfig
from lmkiln.data.corpus.layout import SHARD_FORMAT, format_of
from lmkiln.recipe.first_release import first_keys

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Correction:
    fault: str  # as users will be told
    applies: Callable[[Settings], object] = lambda settings: True
    adds: str | None = None  # a section of settings that the recipe lacked until then


def is_own_text(download: Settings) -> bool:
    """Return whether the text of a download recipe is worth preparing again, to check it.

    The hub's is too large. A recipe that the first release could have written keeps its results,
    unless it has one file twice.
    """
    keys, files = download.get("data", {}), download.get("files", {})
    data = DataConfig(**keys)
    sources = data.sources.values()
    if any(x.repository for x in sources) or (files and {*map(format_of, files)} == {SHARD_FORMAT}):
        return False
    is_demo = data.source == "demo" and not (data.mix or files)
    is_later = bool(keys.keys() - first_keys("data"))
    return not is_demo and (is_later or len(set(files.values())) < len(files))


def _reads_own_files(download: Settings) -> bool:
    """A mixture is left alone: its shards depend on the counts of skipped files, which may vary."""
    return is_own_text(download) and bool(download["files"]) and "mix" not in download["data"]


# A stage's first entry makes its revision 2, the next 3, and so on.
CORRECTIONS: dict[str, tuple[Correction, ...]] = {
    "download": (
        Correction(
            "a stray byte garbled a file, and an archive's secrets or a copy of a held-out file "
            "were trained on",
            _reads_own_files,
        ),
    ),
    "conversations": (
        Correction(
            "held-out or rejected replies were trained on, and a stray byte garbled a file",
            lambda settings: settings.get("chat", {}).get("source", "demo") != "demo",
            adds="data",
        ),
    ),
    "tasks": (
        Correction(
            "rejected replies were scored, and a stray byte garbled a file",
            lambda settings: settings.get("files"),
        ),
    ),
    "evaluate": (
        Correction("val_bpb counted the loss of end-of-text tokens, which have no bytes"),
    ),
    "report": (Correction("its commands trained the demo where a file of yours was missing"),),
}


def corrections_of(stage: str, settings: Settings) -> dict[int, str]:
    """Return the faults that a recipe was open to, by the revision that corrected each."""
    numbered = enumerate(CORRECTIONS.get(stage, ()), start=2)
    return {revision: entry.fault for revision, entry in numbered if entry.applies(settings)}


def settings_at(stage: str, settings: Settings, revision: int) -> dict[str, Any]:
    """Return a stage's settings as an earlier revision wrote them."""
    added = {entry.adds for entry in CORRECTIONS.get(stage, ())[revision - 1 :]}
    return {name: section for name, section in settings.items() if name not in added}


def revision_of(stage: str, settings: Settings) -> int:
    return max(corrections_of(stage, settings), default=1)
