"""One command at a time in a workspace, and no lock left by a dead one."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from lmkiln.console import say
from lmkiln.errors import LmkilnError
from lmkiln.files import cache_folder, hold_lock
from lmkiln.workspace import dvc_internals, paths


@contextmanager
def exclusive(root: Path, *, wait: bool = False) -> Iterator[None]:
    with _lock(root / paths.STATE / "workspace.lock", "in this workspace", wait=wait):
        _clear_dvc_lock(root)
        yield


def machine_turn() -> IO[bytes]:
    """Wait for the machine's lock, by which flows and sweeps take turns across workspaces."""
    return _lock(cache_folder() / "machine.lock", "on this machine", wait=True)


def _lock(path: Path, place: str, *, wait: bool) -> IO[bytes]:
    try:
        return hold_lock(path)
    except BlockingIOError:
        if not wait:
            raise LmkilnError(
                f"lmkiln is already running {place}. Wait, or stop it; `lmkiln status` shows it."
            ) from None
    say(f"Waiting for another run {place}.")
    return hold_lock(path, wait=True)


def _clear_dvc_lock(root: Path) -> None:
    """Remove a stale DVC lock.

    One that is cut short, or whose pid is reused, blocks DVC for good.
    """
    for pid in dvc_internals.lock_holders(root):
        if _is_dvc_in(pid, root):
            raise LmkilnError(
                f"DVC is already running in this workspace, as process {pid}. Wait, or stop it."
            )
    (root / dvc_internals.RUN_LOCK).unlink(missing_ok=True)


def running_stages(root: Path) -> set[str]:
    """Return the stages that DVC is running in the workspace, by the name that it gives each."""
    names = set()
    for pid in set(dvc_internals.lock_holders(root)):
        with suppress(psutil.Error):
            children = psutil.Process(pid).children() if _is_dvc_in(pid, root) else []
            names |= {child.environ().get("DVC_STAGE", "") for child in children}
    return {name.rpartition(":")[2] for name in names if name}


def _is_dvc_in(pid: int, root: Path) -> bool:
    try:
        process = psutil.Process(pid)
        is_dvc = any(
            Path(word).name in ("dvc", dvc_internals.__name__) for word in process.cmdline()
        )
        return is_dvc and Path(process.cwd()).is_relative_to(root.resolve())
    except psutil.Error:
        return False
