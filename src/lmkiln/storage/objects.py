"""The files behind a result: read them, check that shared storage has them, and upload the rest.

DVC is not asked, since it takes a folder's listing as proof of the folder's files, and `dvc push`
succeeds without the objects that the local cache lacks.
"""

import shutil
import tempfile
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path

from lmkiln.files import md5
from lmkiln.storage.remote import Remote
from lmkiln.workspace import paths
from lmkiln.workspace.dvc import has_remote
from lmkiln.workspace.dvc_internals import (
    LISTING,
    cache_folder,
    listed_objects,
    listing_name,
    object_path,
)
from lmkiln.workspace.lockfile import Entry, hashes


def named(entry: Entry, outputs: Collection[str]) -> list[str]:
    """Return the objects that stand for some of an entry's outputs."""
    return [name for path, name in hashes(entry, "outs").items() if path in outputs]


def missing(remote: Remote, cache: Path, tops: list[str]) -> list[str]:
    """List the objects of some outputs that the remote lacks, or has cut short. Listings last."""
    files = [file for top in tops if top.endswith(LISTING) for file in _listed(remote, cache, top)]
    names = list(dict.fromkeys(files + tops))
    return [
        name
        for name, size in zip(names, remote.sizes([*map(object_path, names)]), strict=True)
        if size is None or _differs(cache / object_path(name), name, size)
    ]


def _differs(local: Path, name: str, size: int) -> bool:
    return local.exists() and local.stat().st_size != size and _is_intact(local, name)


def _is_intact(path: Path, name: str) -> bool:
    return path.exists() and md5(path) == name.removesuffix(LISTING)


def _listed(remote: Remote, cache: Path, name: str) -> list[str]:
    """Return the objects in a folder, or none if its listing is missing or damaged."""
    cached = cache / object_path(name)
    listing = cached.read_bytes() if cached.exists() else remote.read(object_path(name)) or b""
    return list(listed_objects(listing).values()) if listing_name(listing) == name else []


def in_cache(cache: Path, names: list[str]) -> bool:
    return all((cache / object_path(name)).exists() for name in names)


def complete(remote: Remote, cache: Path, tops: list[str]) -> bool:
    """Upload what the remote lacks of some outputs. Returns whether it then has them all."""
    for name in missing(remote, cache, tops):
        if not _is_intact(path := cache / object_path(name), name):
            return False
        remote.put(path, object_path(name))
    return True


class Store:
    """A workspace's objects, from DVC's cache or else the remote. A damaged one counts as absent.

    The remote is opened when it is first needed. Set it to None to go on without it.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def cache(self) -> Path:
        return cache_folder(self.root)

    @cached_property
    def remote(self) -> Remote | None:
        return Remote(self.root) if has_remote(self.root) else None

    @property
    def is_cache_shared(self) -> bool:
        """Whether the cache lies outside the workspace, where other projects may use it."""
        return not self.cache.resolve().is_relative_to(paths.home(self.root))

    def copy(self, name: str, target: Path, within: str = "") -> bool:
        """Copy a file, or a folder's files whose paths begin with `within`, less that beginning.

        Returns whether all came whole.
        """
        if name.endswith(LISTING):
            listed = self.listing(name).items()
            files = {x.removeprefix(within): file for x, file in listed if x.startswith(within)}
            return bool(files) and all(self.copy(file, target / x) for x, file in files.items())
        return self._copy_object(name, target)

    def listing(self, name: str) -> dict[str, str]:
        """Return a folder's objects by relative path; none for a file, or a folder that is gone."""
        listed = listed_objects(self.content(name) or b"[]") if name.endswith(LISTING) else {}
        return {x: file for x, file in listed.items() if {"", ".."}.isdisjoint(x.split("/"))}

    def read(self, outputs: Mapping[str, str], path: Path) -> bytes | None:
        """Return a file that is one of those outputs, or lies directly in one."""
        name = outputs.get(str(path)) or self.listing(outputs.get(str(path.parent), "")).get(
            path.name
        )
        return self.content(name) if name else None

    def content(self, name: str) -> bytes | None:
        with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
            file = Path(folder, "object")
            return file.read_bytes() if self._copy_object(name, file) else None

    def _copy_object(self, name: str, target: Path) -> bool:
        target.parent.mkdir(parents=True, exist_ok=True)
        if (cached := self.cache / object_path(name)).exists():
            shutil.copyfile(cached, target)
            if _is_intact(target, name):
                return True
        if (remote := self.remote) and remote.sizes([object_path(name)]) != [None]:
            remote.get(object_path(name), target)
        return _is_intact(target, name)
