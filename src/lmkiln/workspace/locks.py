"""One command at a time in a workspace, and no lock left by a dead one."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import IO

import psutil

from lmkiln.console import say
from lmkiln.errors import LmkilnError
from lmkiln.files import cache_folder, hold_lock
from lmkiln.workspace import dvc_internals, paths
from lmkiln.workspace.holders import Holder, describe, holder_of, recorded, stage_of

POLL_SECONDS = 1
LEAST_SECONDS, MOST_SECONDS = 10, 300  # between two lines about the run that is waited for


@contextmanager
def exclusive(root: Path, *, wait: bool = False) -> Iterator[None]:
    with _lock(root / paths.STATE / "workspace.lock", "in this workspace", wait=wait):
        _clear_dvc_lock(root)
        yield


def machine_turn() -> AbstractContextManager[None]:
    """Wait for the machine's lock, by which flows and sweeps take turns across workspaces."""
    return _lock(cache_folder() / "machine.lock", "on this machine", wait=True)


@contextmanager
def _lock(path: Path, place: str, *, wait: bool) -> Iterator[None]:
    with _take(path, place, wait=wait), recorded(path):
        yield


def _take(path: Path, place: str, *, wait: bool) -> IO[bytes]:
    with suppress(BlockingIOError):
        return hold_lock(path)
    if not wait:
        raise LmkilnError(
            f"lmkiln is already running {place}{_naming(holder_of(path))}. Wait, or stop it."
        )
    # A thread reports while this one blocks. A sweep would always beat a run that only polls.
    taken = threading.Event()
    reporter = threading.Thread(target=copy_context().run, args=(_report, path, place, taken))
    reporter.start()
    try:
        return hold_lock(path, wait=True)
    finally:
        taken.set()
        reporter.join()


def _report(path: Path, place: str, taken: threading.Event) -> None:
    """Say which run has the lock when that changes, and how far it is at growing intervals."""
    known, said, due, pause = None, "", 0.0, LEAST_SECONDS
    while True:
        if (holder := holder_of(path)) and holder != known:
            known, due, pause = holder, 0.0, LEAST_SECONDS
        if time.monotonic() >= due:
            if (line := f"Waiting for another run {place}{_naming(holder)}.") != said:
                say(said := line)
            due, pause = time.monotonic() + pause, min(2 * pause, MOST_SECONDS)
        if taken.wait(POLL_SECONDS):
            return


def _naming(holder: Holder | None) -> str:
    return f": {describe(holder)}" if holder else ""


def _clear_dvc_lock(root: Path) -> None:
    """Remove a stale DVC lock.

    One that is cut short, or whose pid is reused, blocks DVC for good.
    """
    for pid in dvc_internals.lock_holders(root):
        if _is_dvc_in(pid, root):
            which = describe(Holder("dvc", pid))
            raise LmkilnError(
                f"DVC is already running in this workspace: {which}. Wait, or stop it."
            )
    (root / dvc_internals.RUN_LOCK).unlink(missing_ok=True)


def running_stages(root: Path) -> set[str]:
    """Return the stages that DVC is running in the workspace, by the name that it gives each."""
    names = set()
    for pid in set(dvc_internals.lock_holders(root)):
        with suppress(psutil.Error):
            children = psutil.Process(pid).children() if _is_dvc_in(pid, root) else []
            names |= {*map(stage_of, children)}
    return names - {""}


def _is_dvc_in(pid: int, root: Path) -> bool:
    try:
        process = psutil.Process(pid)
        is_dvc = any(
            Path(word).name in ("dvc", dvc_internals.__name__) for word in process.cmdline()
        )
        return is_dvc and Path(process.cwd()).is_relative_to(root.resolve())
    except psutil.Error:
        return False
