"""A workspace's stamp: the template files that it was given, and its edits under lmkiln 0.1.0."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.files import read_versioned, write_versioned
from lmkiln.recipe import first_release
from lmkiln.recipe.first_release import Edit
from lmkiln.workspace import paths

VERSION = 2
STAMP = ".lmkiln-template.json"


def read_stamp(root: Path) -> dict[str, Any]:
    """Return the stamp's `files` and `early_edits`. A checkout, its own template, has no files."""
    if not (root / STAMP).exists():
        return {"files": None, "early_edits": _checkout_edits(root)}
    return read_versioned(root / STAMP, VERSION, {1: partial(_add_early_edits, root)})


def write_stamp(root: Path, files: dict[str, str] | None, edits: dict[str, Edit]) -> None:
    write_versioned(root / STAMP, VERSION, {"files": files, "early_edits": edits})


def early_edits(root: Path) -> dict[str, Edit]:
    edits: dict[str, Edit] = read_stamp(root)["early_edits"]
    return edits


def _add_early_edits(root: Path, stamp: dict[str, Any]) -> dict[str, Any]:
    """Migrate from version 1. It is stored at once: later edits must not pass for early ones."""
    edits = first_release.edits(root)
    first_release.warn_of_unrecorded(edits)
    write_stamp(root, stamp["files"], edits)
    return stamp | {"early_edits": edits}


def _checkout_edits(root: Path) -> dict[str, Edit]:
    """Find a checkout's early edits. With no stamp to date them, only its past recipes can."""
    edited = {
        stage: spelt
        for stage in first_release.STAGES
        if (spelt := first_release.spelling(stage, root)) != first_release.spelling(stage)
    }
    past = (root / paths.PAST_RECIPES).glob("*.json") if edited else ()
    used = [json.loads(path.read_bytes())["code"] for path in past]
    if not (stages := [stage for stage, spelt in edited.items() if spelt in used]):
        return {}
    edits = {stage: edit for stage, edit in first_release.edits(root).items() if stage in stages}
    first_release.warn_of_unrecorded(edits)
    write_stamp(root, None, edits)
    return edits
