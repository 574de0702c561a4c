"""Take a mixture's unchanged sources from a stage's earlier results, in DVC's cache or the remote.

Each part holds a file with the hash of all that it was made from. A folder's listing names that
file by its content, so a part is found without opening anything else.
"""

import os
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from lmkiln.console import say, warn
from lmkiln.files import digest, md5, write_versioned
from lmkiln.pipeline.recipe.code import code_hashes
from lmkiln.pipeline.recipe.reading import Recipe
from lmkiln.pipeline.recipe.shipped import edited_modules
from lmkiln.pipeline.storage import results
from lmkiln.pipeline.storage.objects import copy_object
from lmkiln.pipeline.storage.remote import Remote, Unreachable
from lmkiln.pipeline.storage.runs import RERUN_VARIABLE
from lmkiln.pipeline.workspace import lockfile, paths
from lmkiln.pipeline.workspace.dvc import has_remote
from lmkiln.pipeline.workspace.dvc_internals import (
    LISTING,
    cache_folder,
    listed_objects,
)

VERSION = 1
KEY_FILE = "part.json"


class EarlierParts:
    """A `lmkiln.data.parts.Reuse` for a stage's recipe. `lmkiln rerun` makes every part anew."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.root, self.is_offline = recipe, Path(), False

    def __call__(self, inputs: object, folder: Path, make: Callable[[], object]) -> None:
        key = {"inputs": digest([inputs, self._code])}
        write_versioned(folder / KEY_FILE, VERSION, key)
        wanted = md5(folder / KEY_FILE)
        for files in self._parts.get(wanted, []) if RERUN_VARIABLE not in os.environ else []:
            if all(self._copy(name, folder / path) for path, name in files.items()):
                say(f"{folder.name}: unchanged, and taken from an earlier result")
                return
        shutil.rmtree(folder)
        make()
        write_versioned(folder / KEY_FILE, VERSION, key)

    @cached_property
    def _code(self) -> object:
        """The stage's own code. That of a plugin is among the inputs of the part that runs it."""
        stage = self.recipe.stage
        is_edited = bool(edited_modules(stage, self.root)[0])
        code = code_hashes(stage, self.root, self.recipe.revision)
        return code, self.recipe.custom if is_edited else {}

    @cached_property
    def _parts(self) -> dict[str, list[dict[str, str]]]:
        """Each earlier part's objects by relative path, under the object of its key file."""
        stage, found = self.recipe.stage, dict[str, list[dict[str, str]]]()
        locked = lockfile.read_lock(paths.home()).get(stage, {})
        entries = [locked, *results.every_result(self.root, stage)]
        outputs = (name for entry in entries for name in lockfile.hashes(entry, "outs").values())
        for name in dict.fromkeys(outputs):
            listing = paths.home() / paths.STATE / f".{os.getpid()}{LISTING}"
            if name.endswith(LISTING) and self._copy(name, listing):
                parts: dict[str, dict[str, str]] = {}
                for path, file in listed_objects(listing.read_bytes()).items():
                    part, _, within = path.partition("/")
                    parts.setdefault(part, {})[within] = file
                for files in parts.values():
                    found.setdefault(files.get(KEY_FILE, ""), []).append(files)
            listing.unlink(missing_ok=True)
        return found

    def _copy(self, name: str, target: Path) -> bool:
        """Copy an object from the cache, or else the remote. Returns whether it came whole."""
        try:
            return copy_object(
                name, target, self._cache, lambda: None if self.is_offline else self._remote
            )
        except Unreachable as error:
            warn(f"Cannot look for prepared sources in shared storage ({error}). Going on.")
            self.is_offline = True
            return False

    @cached_property
    def _cache(self) -> Path:
        return cache_folder(self.root)

    @cached_property
    def _remote(self) -> Remote | None:
        return Remote(self.root) if has_remote(self.root) else None
