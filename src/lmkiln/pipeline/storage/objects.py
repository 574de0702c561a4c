"""Check that the files behind a result are in shared storage, and upload those that are not.

DVC cannot be asked. It takes a folder's listing as proof of the folder's files, and `dvc push`
succeeds without the objects that the local cache lacks.
"""

import shutil
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from lmkiln.files import md5
from lmkiln.pipeline.storage.remote import Remote
from lmkiln.pipeline.workspace.dvc_internals import LISTING, listed_objects, object_path
from lmkiln.pipeline.workspace.lockfile import Entry, hashes


def missing(remote: Remote, cache: Path, entry: Entry, outputs: Collection[str]) -> list[str]:
    """List the objects of some outputs that the remote lacks, or has cut short. Listings last."""
    tops = [name for path, name in hashes(entry, "outs").items() if path in outputs]
    files = [file for top in tops if top.endswith(LISTING) for file in _listed(remote, cache, top)]
    names = list(dict.fromkeys(files + tops))
    return [
        name
        for name, size in zip(names, remote.sizes([*map(object_path, names)]), strict=True)
        if size is None or _differs(cache / object_path(name), name, size)
    ]


def _differs(local: Path, name: str, size: int) -> bool:
    return local.exists() and local.stat().st_size != size and _is_sound(local, name)


def _is_sound(path: Path, name: str) -> bool:
    return path.exists() and md5(path) == name.removesuffix(LISTING)


def _listed(remote: Remote, cache: Path, name: str) -> list[str]:
    """Return the objects in a folder, or none if no sound listing is to be had."""
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
        listing = cache / object_path(name)
        if not listing.exists() and remote.sizes([object_path(name)]) != [None]:
            remote.get(object_path(name), listing := Path(folder, name))
        sound = _is_sound(listing, name)
        return list(listed_objects(listing.read_bytes()).values()) if sound else []


def in_cache(cache: Path, names: list[str]) -> bool:
    return all((cache / object_path(name)).exists() for name in names)


def complete(remote: Remote, cache: Path, entry: Entry, outputs: Collection[str]) -> bool:
    """Upload what the remote lacks of some outputs. Returns whether it then has them all."""
    for name in missing(remote, cache, entry, outputs):
        if not _is_sound(path := cache / object_path(name), name):
            return False
        remote.put(path, object_path(name))
    return True


def copy_object(name: str, target: Path, cache: Path, remote: Callable[[], Remote | None]) -> bool:
    """Copy an object from the cache, or else from any remote. Returns whether it came whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if (cached := cache / object_path(name)).exists():
        shutil.copyfile(cached, target)
    elif (storage := remote()) and storage.sizes([object_path(name)]) != [None]:
        storage.get(object_path(name), target)
    else:
        return False
    return _is_sound(target, name)
