"""The only module that imports DVC, or knows the layout of its cache and lock files.

None of this is DVC's public interface, so tests/workspace/test_dvc_internals.py checks each
function against the installed version. DVC takes half a second to import, and the `dvc` command
would pay that for each call.
"""

import gc
import inspect
import json
import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.console import EVENTS_VARIABLE, detail
from lmkiln.errors import EXIT_VARIABLE, LmkilnError
from lmkiln.files import replacing, text_md5
from lmkiln.processes import setting_variable
from lmkiln.workspace import paths

LISTING = ".dir"  # ends the name of the object that lists a folder
RUN_LOCK = Path(".dvc/tmp/rwlock")
# How those of DVC's log messages begin that tell nothing about a run.
CHATTER = (
    *("> exec ", "Updating lock", "Generating lock", "To track the", "To enable auto"),
    f"'{paths.TRAIN}/log.jsonl' is empty",  # as it is after a run of no steps
)


@dataclass(frozen=True)
class Stage:
    command: str
    deps: list[str]
    outs: list[str]
    always_runs: bool
    params_files: list[str]
    pushed: list[str]  # the outputs that belong in the default remote
    cleared: list[str]  # those that DVC deletes before it runs the stage
    restorable: bool = True  # whether its outputs can all be had from the cache


@contextmanager
def _repository(root: Path) -> Iterator[Any]:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with Repo(str(root), uninitialized=True) as repository:
            yield repository
    except DvcException as error:
        causes = filter(None, (error, error.__cause__))
        raise LmkilnError(f"DVC cannot read the workspace: {': '.join(map(str, causes))}") from None


def read_stages(root: Path) -> dict[str, Stage]:
    """Read dvc.yaml, with its `foreach`, `matrix` and variables expanded."""

    def relative(files: list[Any]) -> list[str]:
        return [os.path.relpath(file.fs_path, root.resolve()) for file in files]

    def describe(stage: Any) -> Stage:
        in_root = Path(stage.wdir) == root.resolve()
        return Stage(
            command=stage.cmd,
            deps=relative([dep for dep in stage.deps if dep not in stage.params]),
            outs=relative(stage.outs),
            always_runs=stage.always_changed,
            params_files=relative(stage.params),
            pushed=relative([o for o in stage.outs if o.use_cache and o.can_push and not o.remote]),
            cleared=relative([out for out in stage.outs if not out.persist]),
            restorable=in_root and not stage.frozen and all(out.use_cache for out in stage.outs),
        )

    with _repository(root.resolve()) as repository:
        stages = repository.stage.load_all(str(root.resolve() / paths.GRAPH))
        return {stage.name: describe(stage) for stage in stages}


def changes(root: Path) -> dict[str, list[Any]]:
    """Return each changed stage's entry in `dvc status`. That command fails while a stage runs."""

    # DVC gives paths from the working directory, if that is within the workspace.
    start = Path.cwd() if Path.cwd().is_relative_to(root := root.resolve()) else root

    def from_root(change: Any) -> Any:
        if isinstance(change, str):
            return change
        return {
            kind: {os.path.relpath(start / path, root): how for path, how in files.items()}
            for kind, files in change.items()
        }

    with _repository(root) as repository:
        stages = repository.stage.load_all(str(root / paths.GRAPH))
        unlocked = inspect.unwrap(type(stages[0]).status)
        found = {stage.name: unlocked(stage) for stage in stages}
    return {name: [*map(from_root, *own.values())] for name, own in found.items() if own}


def cache_folder(root: Path) -> Path:
    with _repository(root) as repository:
        return Path(repository.cache.local_cache_dir)


def object_path(name: str) -> str:
    """Return where DVC keeps an object, in its cache and in a remote."""
    return f"files/md5/{name[:2]}/{name[2:]}"


def listed_objects(listing: bytes) -> dict[str, str]:
    """Return the object of each file in a folder's listing, by the file's relative path."""
    return {file["relpath"]: file["md5"] for file in json.loads(listing)}


def folder_listing(objects: dict[str, str]) -> bytes:
    """Return the listing of a folder that has those objects, by relative path."""
    return json.dumps(
        [{"md5": objects[path], "relpath": path} for path in sorted(objects)]
    ).encode()


def listing_name(listing: bytes) -> str:
    return text_md5(listing) + LISTING


def refill_cache(root: Path, stage: str) -> None:
    """Put a stage's outputs back into DVC's cache, where the workspace has the only copy."""
    with _repository(root) as repository:
        for out in repository.stage.load_one(str(root.resolve() / paths.GRAPH), stage).outs:
            if out.use_cache and out.exists and out.changed_cache() and not out.workspace_status():
                out.commit()


def default_remote(root: Path) -> tuple[str, Any, str, bool]:
    """Return the remote's name, filesystem and path, and whether DVC verifies what it fetches."""
    with _repository(root) as repository:
        remote = repository.cloud.get_remote()
        return remote.name, remote.fs, remote.path, bool(remote.config.get("verify"))


def progress_callback(on_progress: Callable[[], None]) -> Any:
    """Return a callback that a filesystem's `put_file` accepts."""
    from dvc.fs import Callback

    return Callback(hooks={"progress": lambda *_, **__: on_progress()})


@contextmanager
def editing_config(root: Path, level: str) -> Iterator[dict[str, Any]]:
    """Yield the `repo` or `local` settings, and store them.

    `dvc config` writes only ASCII, and an accent in a path makes it leave an empty file.
    """
    from configobj import ConfigObj
    from dvc.config import Config, ConfigError, _pack_named, merge

    try:
        config = Config(str(root / ".dvc"), validate=False)
        yield (settings := config.load_one(level))
        settings = config._save_paths(settings, config.files[level])
        merge(merged := config.load_config_to_level(level), settings)
        config.validate(merged)
    except ConfigError as error:
        raise LmkilnError(f"DVC refuses its settings: {error}.") from None
    lines = ConfigObj(_pack_named(settings)).write()
    path = Path(config.files[level]).resolve()
    with replacing(path) as new:
        new.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        if path.exists():  # it may hold credentials
            new.chmod(path.stat().st_mode)


def share_config(root: Path, copy: Path) -> None:
    """Give a copy of the workspace its cache and remotes. DVC keeps their relative paths true."""
    from dvc.config import Config

    theirs = Config(str(root / ".dvc"), validate=False)
    for level in ("repo", "local"):
        with editing_config(copy, level) as config:
            config.clear()
            config.update(theirs.load_one(level))
            config["core"]["no_scm"] = True
            if level == "repo":
                config["cache"].setdefault("dir", os.path.relpath(root / ".dvc/cache"))


def lock_holders(root: Path) -> list[int]:
    """Return the process ids in DVC's lock on running stages, or none if it is cut short."""
    try:
        held = json.loads((root / RUN_LOCK).read_bytes())
        readers = (holder for holders in held["read"].values() for holder in holders)
        return [holder["pid"] for holder in (*held["write"].values(), *readers)]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return []


def _write_lock_atomically() -> None:
    """Have DVC write dvc.lock beside its place, and rename it.

    It would empty the file first, and a stop just then leaves one that it refuses ever after.
    """
    from dvc.utils.serialize import _common

    in_place = _common._dump_data

    def dump(path: str, *arguments: Any, **keywords: Any) -> None:
        if Path(path).name != paths.LOCK.name:
            in_place(path, *arguments, **keywords)
            return
        with replacing(Path(path).resolve()) as new:
            in_place(str(new), *arguments, **keywords)

    _common._dump_data = dump


def _is_shown(record: logging.LogRecord) -> bool:
    """Filter DVC's messages. Under a display, the routine ones become details."""
    message = record.getMessage().strip()
    if message.startswith(CHATTER):
        return False
    if record.levelno >= logging.ERROR:  # unless the stage has said why it failed
        return not Path(os.environ.get(EXIT_VARIABLE, "")).is_file()
    if record.levelno < logging.WARNING and os.environ.get(EVENTS_VARIABLE):
        detail(message)
        return False
    return True


def main() -> None:
    """Run the `dvc` commands that arrive on a socket, each as a line of JSON.

    DVC's advice is filtered out, as it would repeat for every stage. `--quiet` hides errors too.
    """
    gc.set_threshold(100_000)  # it is mostly imports, and collecting among them is slow
    from dvc.cli import main as dvc
    from dvc.ui import ui

    for handler in logging.getLogger("dvc").handlers:
        handler.addFilter(_is_shown)
    ui.enable = lambda: None  # it starts disabled, and only advises `dvc push`
    _write_lock_atomically()
    with suppress(KeyboardInterrupt), socket.socket(fileno=int(sys.argv[1])) as line:
        for arguments, variables in map(json.loads, line.makefile()):
            with ExitStack() as restored:
                for name, value in variables.items():
                    restored.enter_context(setting_variable(name, value))
                code = dvc(arguments)
            line.sendall(b"1" if code else b"0")


if __name__ == "__main__":
    main()
