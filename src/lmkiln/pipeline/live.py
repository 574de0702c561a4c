"""Find a checkpoint of a run in progress, by the name that stands for it as a MODEL."""

import time
from contextlib import suppress
from pathlib import Path

from lmkiln.checkpoint.folder import checkpoints, step_of
from lmkiln.checkpoint.progress import OUTLINE, SAVE_NOW
from lmkiln.console import say
from lmkiln.errors import LmkilnError
from lmkiln.storage import runs
from lmkiln.workspace import paths

LATEST = "latest"
SAVE_SECONDS = 60  # to wait for a checkpoint that was asked for


def named_run(name: str) -> runs.Unfinished | None:
    """Return the unfinished run that `latest`, or a run's name, means. A folder comes first."""
    if name.startswith("hf:") or Path(name).expanduser().joinpath("config.json").exists():
        return None
    root = paths.enclosing_workspace(Path.cwd())
    known = runs.unfinished_runs(root) if root else []
    if name == LATEST:
        if not known:
            raise LmkilnError(
                f"{LATEST} is the run that is training in this workspace, and there is none. "
                f"A finished model is in {paths.MODEL}."
            )
        return max(known, key=lambda run: (run.is_live, (run.folder / runs.ABOUT).stat().st_mtime))
    is_output = root and Path(name).resolve() in (root / paths.MODEL, root / paths.CHAT_MODEL)
    if is_output and any(run.is_live for run in known):
        raise LmkilnError(
            f"{name} is not made yet. To try it as it trains, give {LATEST} as MODEL."
        )
    return next((run for run in known if run.folder.name == name), None)


def fresh_checkpoint(run: runs.Unfinished) -> Path:
    """Return a run's newest checkpoint. One that is training is asked to take one now."""
    if run.is_live:
        with suppress(OSError):
            (run.folder / SAVE_NOW).touch()
        deadline, now = time.monotonic() + SAVE_SECONDS, run
        while now.is_live and now.step == run.step and time.monotonic() < deadline:
            time.sleep(0.1)
            now = runs.read_run(run.folder)
    if not (found := checkpoints(run.folder)) or not (run.folder / OUTLINE).exists():
        remedy = "Try again after its first step." if run.is_live else "`lmkiln run` resumes it."
        raise LmkilnError(f"The run {run.folder.name} has no checkpoint to try. {remedy}")
    say(f"Using step {step_of(found[0].name):,} of {run.steps:,} of the run {run.folder.name}.")
    return found[0]
