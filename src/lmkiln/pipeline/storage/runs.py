"""Unfinished runs. Their checkpoints are no DVC output, since DVC deletes those before a stage.

A run's name is RECIPE-CODE: a hash of its settings and data, and a hash of its recipe's code.
"""

import os
import shutil
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.checkpoint.folder import checkpoints, prune, step_of
from lmkiln.data.tokenizer.tokenizers import INFO_FILE
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, hold_lock, read_versioned, sha256
from lmkiln.pipeline.storage.objects import in_cache
from lmkiln.pipeline.workspace import paths
from lmkiln.pipeline.workspace.dvc import has_remote
from lmkiln.pipeline.workspace.dvc_internals import cache_folder
from lmkiln.pipeline.workspace.paths import home

VERSION = 1
ABOUT = "run.json"
FINISHED = "finished.json"
ADOPT_VARIABLE = "LMKILN_ADOPT"
RERUN_VARIABLE = "LMKILN_RERUN"  # a stage cannot see that DVC was forced


@dataclass(frozen=True)
class Unfinished:
    folder: Path
    step: int
    description: str


def run_name(settings: Mapping[str, Any], code: Mapping[str, str], root: Path) -> str:
    data = [
        manifest.read_text(encoding="utf-8")
        for shards in (paths.TRAIN_SHARDS, paths.VAL_SHARDS)
        for manifest in sorted((root / shards).rglob("manifest.json"))  # a mixture has several
    ]
    if (weights := root / paths.BASE / "model.safetensors").exists():
        data.append(sha256(weights))
    return _name(settings, data, code)


def chat_run_name(settings: Mapping[str, Any], code: Mapping[str, str], root: Path) -> str:
    conversations = sorted((root / paths.CONVERSATIONS).glob("*.jsonl"))
    model = (root / paths.MODEL / name for name in ("config.json", "model.safetensors", INFO_FILE))
    return _name(settings, [sha256(path) for path in (*conversations, *model)], code)


def _name(settings: Mapping[str, Any], data: list[str], code: Mapping[str, str]) -> str:
    recipe = [settings, data, os.environ.get(RERUN_VARIABLE, "0")]
    return f"{digest(recipe)[:12]}-{digest(code)[:8]}"


def unfinished_runs(root: Path) -> list[Unfinished]:
    runs = []
    for about in sorted((home(root) / paths.CHECKPOINTS).glob(f"*/{ABOUT}")):
        newest = checkpoints(about.parent)[:1]
        description = read_versioned(about, VERSION)["description"]
        runs.append(Unfinished(about.parent, step_of(newest[0].name) if newest else 0, description))
    return runs


def remove_run(folder: Path) -> None:
    try:
        lock = hold_lock(folder / "run.lock")
    except BlockingIOError:
        raise LmkilnError(f"The run {folder.name} is training now. Stop it first.") from None
    with closing(lock):
        shutil.rmtree(folder)


def finished_runs(root: Path) -> list[Path]:
    """List the runs whose model is in DVC's cache, so that their checkpoints can go."""
    markers = list((home(root) / paths.CHECKPOINTS).glob(f"*/{FINISHED}"))
    if not markers:
        return []
    cache = cache_folder(root)
    return [
        marker.parent
        for marker in markers
        if in_cache(cache, read_versioned(marker, VERSION)["md5"])
    ]


def remove_finished(root: Path) -> None:
    for run in finished_runs(root):
        if has_remote(home(root)):  # the name stays, for the push that removes the run's mirror
            prune(run, keep=0)
        else:
            remove_run(run)
