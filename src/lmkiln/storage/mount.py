"""Tell a folder that is shared storage from the empty mount point that its disk leaves behind."""

import shlex
from contextlib import suppress
from pathlib import Path

from lmkiln.console import say
from lmkiln.files import write_versioned

VERSION = 1
MARKER = "lmkiln-storage.json"
# What DVC and lmkiln keep in a remote. One from before there were markers has only these.
ENTRIES = ("files", "results", "resume", "runs", "sources", "recipes")


def is_marked(folder: Path) -> bool:
    return (folder / MARKER).exists()


def is_used(folder: Path) -> bool:
    return any((folder / entry).exists() for entry in ENTRIES)


def mark(folder: Path) -> None:
    """Make the folder if need be, and write the marker. Says so, since the disk may be missing."""
    if is_marked(folder):
        return
    content = {"about": "lmkiln takes this folder for an unmounted disk if this file is missing."}
    if is_used(folder):
        with suppress(OSError):  # it may be read-only, and is recognised without the marker
            write_versioned(folder / MARKER, VERSION, content)
            say(f"Marked {folder} as shared storage, with the file {MARKER}.")
        return
    if not folder.exists():
        found = "did not exist, so it was made"
    else:
        found = "held only other files" if any(folder.iterdir()) else "was empty"
    write_versioned(folder / MARKER, VERSION, content)
    say(
        f"The folder {folder} {found}. It is now marked as new shared storage. If a disk should "
        f"be mounted there, delete {MARKER} from it and mount the disk."
    )


def missing_message(folder: Path) -> str:
    found = f"has no {MARKER}" if folder.is_dir() else "is not there"
    return (
        f"the folder {folder} {found}. Is its disk mounted? If the folder really is new, "
        f"`lmkiln remote {shlex.quote(str(folder))}` sets it up"
    )
