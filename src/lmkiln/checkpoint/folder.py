"""A run's checkpoints on disk: folders that appear whole or not at all, with a hash of each file.

A folder is named STEP-HASH, by its manifest, so two writers never give one name to two contents.
"""

import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import Field

from lmkiln.config import Config, Count, NonNegative, Positive
from lmkiln.console import warn
from lmkiln.drive import LEAST_CHECKPOINTS, discard, is_on_drive
from lmkiln.errors import LmkilnError
from lmkiln.files import hold_lock, read_versioned, sha256, write_versioned

VERSION = 1
MANIFEST = "manifest.json"
NAME = re.compile(r"\d{10}-[0-9a-f]{12}")
PLAIN_FILE = re.compile(r"\w[\w.-]*")  # a manifest from elsewhere may not point out of its folder
UPLOADING = ".uploading"  # a marker is named .uploading.CHECKPOINT.ID


class CheckpointConfig(Config):
    """The `checkpoint` section of params.yaml."""

    every_seconds: NonNegative = 300
    keep: Count = 3
    final_state: bool = True
    restarts: Annotated[int, Field(ge=0)] = 3
    hang_seconds: Positive = 900


class Damaged(LmkilnError):
    """A checkpoint whose bytes are not the ones that were written."""


def step_of(name: str) -> int:
    return int(name.partition("-")[0])


def checkpoints(run: Path) -> list[Path]:
    """List a run's checkpoints, the newest first."""
    return sorted((path for path in run.glob("*") if NAME.fullmatch(path.name)), reverse=True)


@contextmanager
def staging(run: Path) -> Iterator[Path]:
    """Yield a temporary folder beside the checkpoints, which no reader looks at."""
    run.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=".partial-", dir=run))
    try:
        yield folder
    finally:
        _delete(folder)


def _delete(folder: Path) -> None:
    discard(folder)
    shutil.rmtree(folder, ignore_errors=True)


def seal(folder: Path, step: int) -> Path:
    """Write a staged folder's manifest, and publish it as a checkpoint."""
    hashes = {path.name: sha256(path) for path in sorted(folder.iterdir())}
    write_versioned(folder / MANIFEST, VERSION, {"step": step, "files": hashes})
    return publish(folder, f"{step:010d}-{sha256(folder / MANIFEST)[:12]}")


def publish(folder: Path, name: str) -> Path:
    """Flush a staged folder to the disk, and only then give it its name."""
    target = folder.with_name(name)
    for path in (*folder.iterdir(), folder):
        _sync(path)
    if not target.exists():
        folder.rename(target)
        _sync(target.parent)
    return target


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def listed_files(folder: Path, name: str) -> dict[str, str]:
    """Return the manifest's files and hashes, after checking it against the checkpoint's name."""
    manifest = folder / MANIFEST
    if not manifest.is_file() or not sha256(manifest).startswith(name.partition("-")[2]):
        raise Damaged(f"its {MANIFEST} is missing or altered")
    files: dict[str, str] = read_versioned(manifest, VERSION)["files"]
    if not all(map(PLAIN_FILE.fullmatch, files)):
        raise Damaged(f"its {MANIFEST} names a file outside it")
    return files


def check(folder: Path, name: str) -> None:
    for file, digest in listed_files(folder, name).items():
        if not (folder / file).is_file() or sha256(folder / file) != digest:
            raise Damaged(f"its {file} is missing or altered")


def newest_sound(run: Path) -> Path | None:
    """Return the newest undamaged checkpoint.

    Damaged ones are renamed, so that `prune` does not count them among those to keep.
    """
    for folder in checkpoints(run):
        try:
            check(folder, folder.name)
        except Damaged as error:
            warn(f"The checkpoint of step {step_of(folder.name):,} is not used: {error}.")
            _delete(aside := folder.with_name(f"damaged-{folder.name}"))
            folder.rename(aside)
        else:
            return folder
    return None


@contextmanager
def uploading(checkpoint: Path) -> Iterator[None]:
    """Keep `prune` from removing a checkpoint, by a marker file that this process holds locked.

    Each uploader has its own marker: a stopped run's uploader may outlast the start of the next
    run.
    """
    token = uuid.uuid4().hex
    new = checkpoint.with_name(f".{token}.tmp")
    marker = checkpoint.with_name(f"{UPLOADING}.{checkpoint.name}.{token}")
    with closing(hold_lock(new)):
        new.rename(marker)  # locked first, or `prune` could take it for a dead uploader's
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)


def _being_uploaded(run: Path) -> set[str]:
    """Return the checkpoints that live uploaders have marked, and remove dead ones' markers."""
    names = set()
    for marker in run.glob(f"{UPLOADING}.*.*"):
        try:
            hold_lock(marker).close()
        except BlockingIOError:
            names.add(marker.name.split(".")[2])
        else:
            marker.unlink(missing_ok=True)
    return names


def prune(run: Path, keep: int) -> None:
    """Remove all but the newest `keep` checkpoints and any being uploaded. 0 removes them all."""
    in_use = _being_uploaded(run)
    if keep and is_on_drive(run):
        keep = max(keep, LEAST_CHECKPOINTS)
    for folder in checkpoints(run)[keep:]:
        if keep and folder.name in in_use:
            continue
        with staging(run) as bin_:  # renamed first, so that nobody reads a half-deleted one
            folder.rename(bin_ / folder.name)


def spare_one(run: Path) -> None:
    """On Drive, send a checkpoint of a run that is about to be removed to the bin whole.

    What replaces the run may not have been uploaded yet, and nor may its newest checkpoint.
    """
    whole = [folder for folder in checkpoints(run) if (folder / MANIFEST).exists()]
    if whole and is_on_drive(run):
        shutil.rmtree(whole[:LEAST_CHECKPOINTS][-1], ignore_errors=True)


def clear_partial(run: Path) -> None:
    """Remove what killed writers left. Call it only while holding the run's writer lock."""
    for folder in run.glob(".partial-*"):
        _delete(folder)
