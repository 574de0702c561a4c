"""Calls to the `dvc` command."""

import configparser
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmkiln.errors import EXIT_VARIABLE, LmkilnError, StageFailed
from lmkiln.processes import NO_TELEMETRY, Child, Relay, start_child
from lmkiln.workspace import dvc_internals

DVC = (sys.executable, "-m", "dvc", "--wait-for-lock")


def environment() -> dict[str, str]:
    """Return the variables for a stage, with this Python first on the PATH."""
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)))
    return {"PATH": path, **NO_TELEMETRY}


def ask(root: Path, *arguments: str) -> str:
    """Run a DVC command and return its output, or raise its error."""
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start_child([*DVC, *arguments], environment(), cwd=root, **pipes) as child:
        try:
            output, errors = child.communicate()
        finally:
            child.terminate()
    if child.returncode:
        said = [line for line in errors.decode(errors="replace").splitlines() if line.strip()]
        raise LmkilnError(f"`dvc {arguments[0]}` failed: {' '.join(said[:3])}")
    return output.decode()


def allow_missing_git(root: Path) -> None:
    """Tell DVC to do without git if there is no repository, as in a downloaded archive."""
    local = root / ".dvc/config.local"
    in_git = any((folder / ".git").exists() for folder in (root, *root.parents))
    told = local.exists() and b"no_scm" in local.read_bytes()
    if in_git == told:
        with dvc_internals.editing_config(root, "local") as config:
            config["core"].pop("no_scm", None)
            config["core"] |= {} if in_git else {"no_scm": True}


class Session:
    """One DVC process for many calls of `dvc repro`, since it takes a second to start.

    Its output goes to `relay`, if there is one, and then it is `apart` from the terminal's signals.
    """

    def __init__(self, root: Path, relay: Relay | None = None, *, apart: bool = True) -> None:
        self._root, self._relay, self._apart = root, relay, apart and bool(relay)
        self._child: Child | None = None

    def repro(
        self,
        *arguments: str,
        variables: dict[str, str] | None = None,
        tick: Callable[[], object] = lambda: None,
    ) -> None:
        """Run `dvc repro`, or raise what its stage said."""
        with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
            told, child = Path(folder, "code"), self._running()
            variables = (variables or {}) | {EXIT_VARIABLE: str(told)}
            request = json.dumps([["--wait-for-lock", "repro", *arguments], variables])
            with suppress(OSError):  # it has died, which the wait finds
                self._line.sendall(f"{request}\n".encode())
            child.watch(tick, self._line.fileno())
            if child.process.poll() is None and self._line.recv(1) == b"0":
                return
            said = told.read_text(encoding="utf-8") if told.exists() else ""
        self.close()
        code, _, cause = said.partition("\n")
        raise StageFailed(int(code or 1), cause or f"{arguments[-1]} failed. Its log says why.")

    def _running(self) -> Child:
        if not self._child or self._child.process.poll() is not None:
            self.close()
            # Both ends stay open here, so that its death is never taken for an answer.
            self._line, self._far_end = socket.socketpair()
            self._child = Child(
                [sys.executable, "-m", dvc_internals.__name__, str(self._far_end.fileno())],
                environment(),
                self._relay,
                cwd=self._root,
                pass_fds=[self._far_end.fileno()],
                start_new_session=self._apart,
            )
        return self._child

    def close(self) -> None:
        if self._child:
            for held in (self._child, self._line, self._far_end):
                held.close()
            self._child = None

    __del__ = close


def has_remote(root: Path) -> bool:
    config = configparser.ConfigParser(interpolation=None, strict=False)
    config.read([root / ".dvc/config", root / ".dvc/config.local"], encoding="utf-8")
    return bool(config.get("core", "remote", fallback=None))
