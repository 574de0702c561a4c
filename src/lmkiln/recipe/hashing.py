"""The hashes of the user's files, remembered so that only a changed file is read again."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, sha256, write_versioned
from lmkiln.workspace import paths

VERSION = 1

Hashes = dict[str, str]


def memory_of(source: str, root: Path) -> Path:
    """Return the file that caches the hashes of a source's files on this machine."""
    name = hashlib.sha256(source.encode()).hexdigest()[:16]
    return paths.home(root) / paths.SOURCES / f"{name}.json"


def hash_files(files: Mapping[str, Path], memory: Path) -> Hashes:
    """Hash files, reading only those whose ctime changed. No program can set that back."""
    known = {}
    with suppress(LmkilnError):
        known = read_versioned(memory, VERSION)
    hashes, stamps = {}, {}
    for name, path in files.items():
        try:
            status = path.stat()
            stamps[name] = [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
            untouched = known.get("stamps", {}).get(name) == stamps[name]
            hashes[name] = known["files"][name] if untouched else sha256(path)
        except OSError as error:
            raise LmkilnError(f"Cannot read {path}: {error.strerror}.") from None
    write_versioned(memory, VERSION, {"files": hashes, "stamps": stamps})
    return hashes


def dvc_hash(text: str) -> str:
    """Return the hash that dvc.lock would record for a file with this text."""
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def changed_error(name: str) -> LmkilnError:
    return LmkilnError(f"{name} changed while it was being read. Run again.")
