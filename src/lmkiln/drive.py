"""Google Drive, as Colab mounts it. A deleted file goes to its bin, and still takes up the quota.

A write returns before it is uploaded, so a machine that is lost may take its newest files along.
"""

import os
import stat
import uuid
from contextlib import suppress
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")
LARGE_BYTES = 2**20
LEAST_CHECKPOINTS = 2  # the one before the newest has had time to be uploaded


def is_on_drive(path: Path) -> bool:
    try:
        mounts = [os.fsdecode(line).split(" ") for line in MOUNTS.read_bytes().splitlines()]
    except OSError:  # not Linux
        return False
    return any(path.resolve().is_relative_to(x[1]) for x in mounts if x[2] == "fuse.drive")


def discard(path: Path) -> None:
    """On Drive, delete the large files at or under a path, emptied first. Call it before deleting.

    Whatever it leaves, and any error, is for the caller's own deletion.
    """
    if not path.exists() or path.is_symlink() or not is_on_drive(path):
        return
    for file in [path, *path.rglob("*")]:
        with suppress(OSError):
            found = file.lstat()
            if stat.S_ISREG(found.st_mode) and found.st_size >= LARGE_BYTES and found.st_nlink == 1:
                # Renamed first: no new reader finds it, and a kill never leaves it empty.
                aside = file.rename(file.with_name(f".{uuid.uuid4().hex}.tmp"))
                try:
                    if not _is_in_use(aside.resolve()):
                        aside.chmod(0o600)  # DVC's objects are read-only
                        os.truncate(aside, 0)
                finally:
                    aside.unlink()


def _is_in_use(file: Path) -> bool:
    """Return whether a process of this machine has the file open or mapped."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or is another user's and so kept out of the mount
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    if descriptor.readlink() == file:
                        return True
            if os.fsencode(file) in (process / "maps").read_bytes():
                return True
    return False
