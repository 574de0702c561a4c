"""Unfinished runs. Their checkpoints are no DVC output, since DVC deletes those before a stage.

A run's name is RECIPE-CODE: a hash of its settings and data, and a hash of its recipe's code.
"""

import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from lmkiln.checkpoint.folder import checkpoints, prune, spare_one, step_of
from lmkiln.checkpoint.progress import OUTLINE, SAVE_NOW, Progress
from lmkiln.checkpoint.unfinished import ABOUT, ABOUT_VERSION, Unfinished, read_run, runs_in
from lmkiln.console import say
from lmkiln.drive import discard
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, hold_lock, read_versioned, write_versioned
from lmkiln.processes import identity
from lmkiln.storage.objects import in_cache
from lmkiln.storage.remote import Remote
from lmkiln.workspace import paths
from lmkiln.workspace.dvc import has_remote
from lmkiln.workspace.dvc_internals import cache_folder
from lmkiln.workspace.paths import home

VERSION = 1
FINISHED = "finished.json"
ADOPT_VARIABLE = "LMKILN_ADOPT"
LATEST = "latest"  # as a MODEL, the run that is training
SAVE_SECONDS = 60  # to wait for a checkpoint that was asked for
RERUN_VARIABLE = "LMKILN_RERUN"  # a stage cannot see that DVC was forced
PROGRESS = "progress"  # the folder of the remote in which running jobs post their progress
POST_SECONDS = 15
SILENT_SECONDS = 120  # after which a run is no longer taken to be training


def write_about(
    run: Path, description: str, steps: int, batch_tokens: int, needs: Sequence[str] = ()
) -> None:
    """Describe a run, and name this process as the one that trains it."""
    about = {"description": description, "steps": steps, "batch_tokens": batch_tokens}
    write_versioned(
        run / ABOUT, ABOUT_VERSION, about | {"needs": needs, "process": identity(os.getpid())}
    )


def run_name(settings: Mapping[str, Any], data: list[str], code: object) -> str:
    recipe = [settings, data, os.environ.get(RERUN_VARIABLE, "0")]
    return f"{digest(recipe)[:12]}-{digest(code)[:8]}"


def locked(run: Path) -> IO[bytes]:
    """Take a run's lock, which lasts until the result is closed."""
    try:
        return hold_lock(run / "run.lock")
    except BlockingIOError:
        raise LmkilnError(f"The run {run.name} is already training on this machine.") from None


def remove_run(run: Path) -> None:
    with locked(run):
        discard(run)
        shutil.rmtree(run)


def unfinished_runs(root: Path) -> list[Unfinished]:
    return runs_in(home(root) / paths.CHECKPOINTS)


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
        spare_one(run)
        if has_remote(home(root)):  # the name stays, for the push that removes the run's mirror
            prune(run, keep=0)
        else:
            remove_run(run)


def named_run(name: str) -> Unfinished | None:
    """Return the unfinished run that `latest`, or a run's name, means. A folder comes first."""
    if name.startswith("hf:") or Path(name).expanduser().joinpath("config.json").exists():
        return None
    root = paths.enclosing_workspace(Path.cwd())
    known = unfinished_runs(root) if root else []
    if name == LATEST:
        if not known:
            raise LmkilnError(
                f"{LATEST} is the run that is training in this workspace, and there is none. "
                f"A finished model is in {paths.MODEL}."
            )
        return max(known, key=lambda run: (run.is_live, (run.folder / ABOUT).stat().st_mtime))
    is_output = root and Path(name).resolve() in [root / model for model in paths.MODELS]
    if is_output and any(run.is_live for run in known):
        raise LmkilnError(
            f"{name} is not made yet. To try it as it trains, give {LATEST} as MODEL."
        )
    return next((run for run in known if run.folder.name == name), None)


def fresh_checkpoint(run: Unfinished) -> Path:
    """Return a run's newest checkpoint. One that is training is asked to take one now."""
    if run.is_live:
        with suppress(OSError):
            (run.folder / SAVE_NOW).touch()
        deadline, now = time.monotonic() + SAVE_SECONDS, run
        while now.is_live and now.step == run.step and time.monotonic() < deadline:
            time.sleep(0.1)
            now = read_run(run.folder)
    if not (found := checkpoints(run.folder)) or not (run.folder / OUTLINE).exists():
        remedy = "Try again after its first step." if run.is_live else "`lmkiln run` resumes it."
        raise LmkilnError(f"The run {run.folder.name} has no checkpoint to try. {remedy}")
    say(f"Using step {step_of(found[0].name):,} of {run.steps:,} of the run {run.folder.name}.")
    return found[0]


@dataclass(frozen=True)
class ProgressRecord:
    machine: str
    description: str
    progress: Progress
    stopped: bool
    needs: Sequence[str] = ()  # the outputs that the run trains from

    @property
    def age(self) -> float:
        return max(0, time.time() - self.progress.at)

    @property
    def is_live(self) -> bool:
        return not self.stopped and self.age < SILENT_SECONDS


def keep_posting(root: Path, run: Path, ended: threading.Event) -> None:
    """Post until training has ended, then once more. The mirror reports any outage."""
    remote, wait, stopped = None, 1, False
    while not stopped:
        stopped = ended.wait(wait)
        with suppress(LmkilnError, OSError):
            if progress := (state := read_run(run)).progress:
                wait, remote = POST_SECONDS, remote or Remote(root)
                record = ProgressRecord(
                    socket.gethostname(), state.description, progress, stopped, state.needs
                )
                with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
                    write_versioned(file := Path(folder, "file"), VERSION, asdict(record))
                    remote.put(file, f"{PROGRESS}/{run.name}/bulletin.json")


def progress_records(remote: Remote) -> dict[str, ProgressRecord]:
    """Return each run's latest progress record, by the run's name."""
    found = {}
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
        for path in map(Path, remote.fetch_new(PROGRESS, Path(folder))):
            with suppress(LmkilnError, TypeError, KeyError):  # damaged, or of a later release
                fields = read_versioned(folder / path, VERSION)
                fields["progress"] = Progress(**fields["progress"])
                found[path.parts[0]] = ProgressRecord(**fields)
    return found
