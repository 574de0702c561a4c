"""Notice which of the workspace's files the user's code opens, through Python's audit hook.

Every process of a stage appends to one log, which an environment variable names. So a rank or a
worker is heard too, and what a killed stage has opened is not forgotten.
"""

import glob
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from lmkiln.files import cache_folder

LOG_VARIABLE = "LMKILN_OPENED"
LISTED = " (names)"  # follows a glob, where only the names that it matches were read
# Folders whose files are no inputs, or are tracked in another way.
NOT_INPUTS = {".git", ".dvc", ".lmkiln", "site-packages", "dist-packages", "__pycache__"}
OUTPUTS = ("artifacts", "summary", "dvc.lock")
# What lmkiln reads is in the recipe already, unless the user's code asks one of these for it.
LOADERS = {"load_tokenizer", "open_model", "load_task", "load_tasks", "load"}
LIBRARY = f"{Path(__file__).parent.parent}{os.sep}"
LISTERS = ("os", "glob", "pathlib")
OPENING = {"open", "sqlite3.connect", "os.rename"}
# The folder and the glob within it that each event's arguments amount to.
LISTING: dict[str, Callable[..., tuple[Any, Any]]] = {
    "os.listdir": lambda folder: (folder, "*"),
    "os.scandir": lambda folder: (folder, "*"),
    "os.walk": lambda folder, *_: (folder, "**"),
    "glob.glob/2": lambda pattern, _, folder, __: (folder, pattern),
    "pathlib.Path.glob": lambda folder, pattern: (folder, pattern),
    "pathlib.Path.rglob": lambda folder, pattern: (folder, f"**/{pattern}"),
}

Stamp = list[int] | None


def stamp(path: Path) -> Stamp:
    """Return what tells a file from a later version of it. It is empty if there is no file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return []
    return [status.st_size, status.st_mtime_ns]


def note(name: str, state: Stamp, *, wrote: bool = False) -> None:
    """Log a file, by its path from the workspace, with its stamp if that must not change."""
    (log := Path(os.environ[LOG_VARIABLE])).parent.mkdir(parents=True, exist_ok=True)
    with log.open("a", encoding="ascii") as file:
        file.write(json.dumps([name, state, wrote]) + "\n")


def read_log(log: Path) -> dict[str, Stamp]:
    """Return the stamp that each file had when it was first read, unless the code also wrote it."""
    lines = log.read_bytes().split(b"\n")[:-1] if log.is_file() else []
    rows = [json.loads(line) for line in reversed(lines)]
    written = {name for name, _, wrote in rows if wrote}
    return {name: state for name, state, _ in rows if name not in written}


@cache
def watch() -> None:
    """Start noticing in this process, if it works for a stage. A hook cannot be removed again."""
    if log := os.environ.get(LOG_VARIABLE):
        sys.addaudithook(_Watcher((Path.cwd(), Path(log).parents[2]), set()).hear)


@dataclass(frozen=True)
class _Watcher:
    roots: tuple[Path, Path]  # the workspace's copy in which the stage runs, and the workspace
    seen: set[tuple[str, bool]]

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in OPENING:
            path = arguments[event == "os.rename"]
            flags = arguments[2] if event == "open" else os.O_RDWR
            wrote = event == "os.rename" or bool(flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL))
            if (
                (name := self._name(path if wrote else _source_of(path)))
                and (name, wrote) not in self.seen
                and self._opens_for_user()
            ):
                self.seen.add((name, wrote))
                if not (file := self.roots[0] / name).is_dir():
                    note(name, None if flags & os.O_RDWR else stamp(file), wrote=wrote)
        elif event in LISTING and not isinstance(arguments[0], int):
            name = self._name(_joined(*LISTING[event](*arguments)))
            if name and self._lists_for_user(event):
                note(name + LISTED, None)

    def _name(self, path: object) -> str | None:
        """Return a path from the workspace. None if it lies elsewhere, or is no input."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        full = Path(os.path.normpath(Path(os.fsdecode(path)).absolute()))
        root = next(filter(full.is_relative_to, self.roots), None)
        if root is None or full == root or any(map(full.is_relative_to, _foreign_folders())):
            return None
        parts = full.relative_to(root).parts
        return None if parts[0] in OUTPUTS or NOT_INPUTS & set(parts) else "/".join(parts)

    def _opens_for_user(self) -> bool:
        """Return whether the user's code is nearer to the event than lmkiln's."""
        called = None  # the outermost of lmkiln's functions so far
        for frame in _frames():
            if self._is_users(frame):
                break
            if frame.f_code.co_filename.startswith(LIBRARY):
                called = frame.f_code.co_name
        return called is None or called in LOADERS

    def _lists_for_user(self, event: str) -> bool:
        """Return whether the user's code itself asked. Libraries list sys.path all the time."""
        for frame in _frames():
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in LISTERS:
                return self._is_users(frame)
            if event.startswith("os.") and frame.f_code.co_name not in ("iterdir", "walk"):
                break  # it is a step of a glob, which has had its own event
        return False

    def _is_users(self, frame: FrameType) -> bool:
        file = Path(frame.f_code.co_filename)
        return file.is_absolute() and (file.is_relative_to(code_folder()) or bool(self._name(file)))


def _joined(folder: str | bytes | Path | None, pattern: str | bytes | Path) -> Path:
    return Path(glob.escape(os.path.relpath(os.fsdecode(folder or "."))), os.fsdecode(pattern))


def _source_of(path: object) -> object:
    """Return a module's source in place of its bytecode, which is all that an import may open."""
    is_bytecode = isinstance(path, str) and path.endswith(".pyc") and "__pycache__" in path
    return re.sub(r"__pycache__/([^./]*)[^/]*$", r"\1.py", str(path)) if is_bytecode else path


def code_folder() -> Path:
    """Return where the copies of the user's modules lie, from which they are imported."""
    return cache_folder() / "code"


@cache
def _foreign_folders() -> list[Path]:
    """List the folders that may lie within the workspace and are not the user's."""
    prefixes = map(Path, (sys.prefix, sys.base_prefix))  # one such as /usr may hold the workspace
    pythons = (x / "lib" if Path.cwd().is_relative_to(x) else x for x in prefixes)
    return [Path(LIBRARY), cache_folder(), *pythons]


def _frames() -> Iterator[FrameType]:
    """Yield the frames that led to an event, from the innermost."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_filename != __file__:
            yield frame
        frame = frame.f_back
