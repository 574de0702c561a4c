"""Unfinished runs. Their checkpoints are no DVC output, since DVC deletes those before a stage.

A run's name is RECIPE-CODE: a hash of its settings and data, and a hash of its recipe's code.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from lmkiln.checkpoint.folder import checkpoints, prune, step_of
from lmkiln.checkpoint.progress import Progress, read_progress
from lmkiln.data.tokenizer import INFO_FILE
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, hold_lock, read_versioned, sha256, write_versioned
from lmkiln.processes import is_alive
from lmkiln.storage.objects import in_cache
from lmkiln.workspace import paths
from lmkiln.workspace.dvc import has_remote
from lmkiln.workspace.dvc_internals import cache_folder
from lmkiln.workspace.paths import home

VERSION = 1
ABOUT = "run.json"
FINISHED = "finished.json"
ADOPT_VARIABLE = "LMKILN_ADOPT"
RERUN_VARIABLE = "LMKILN_RERUN"  # a stage cannot see that DVC was forced


@dataclass(frozen=True)
class Unfinished:
    folder: Path
    step: int  # of the newest checkpoint
    description: str
    steps: int = 0  # 0 if an earlier release began it
    batch_tokens: int = 0
    is_live: bool = False
    needs: Sequence[str] = ()  # the outputs that it trains from

    @property
    def progress(self) -> Progress | None:
        return read_progress(self.folder, self.steps, self.batch_tokens) if self.steps else None


def write_about(
    run: Path, description: str, steps: int, batch_tokens: int, needs: Sequence[str] = ()
) -> None:
    """Describe a run, and name this process as the one that trains it."""
    about = {"description": description, "steps": steps, "batch_tokens": batch_tokens}
    write_versioned(
        run / ABOUT, VERSION, about | {"needs": needs, "process": _identity(os.getpid())}
    )


def _identity(pid: int) -> list[float] | None:
    """Tell a process from a later one with its id. Trying the lock could turn a start away."""
    with suppress(psutil.Error):
        if is_alive(process := psutil.Process(pid)):
            return [pid, round(process.create_time() - psutil.boot_time(), 1)]
    return None


def read_run(folder: Path) -> Unfinished:
    about, newest = read_versioned(folder / ABOUT, VERSION), checkpoints(folder)[:1]
    process = about.get("process") or []
    return Unfinished(
        folder,
        step=step_of(newest[0].name) if newest else 0,
        description=about["description"],
        steps=about.get("steps", 0),
        batch_tokens=about.get("batch_tokens", 0),
        is_live=bool(process) and _identity(process[0]) == process,
        needs=about.get("needs", ()),
    )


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
    found = sorted((home(root) / paths.CHECKPOINTS).glob(f"*/{ABOUT}"))
    return [read_run(about.parent) for about in found]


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
