"""Take a mixture's unchanged sources from a stage's earlier results, in DVC's cache or the remote.

Each part holds a file with the hash of all that it was made from. A folder's listing names that
file by its content, so a part is found without opening anything else.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from lmkiln.console import say, warn
from lmkiln.files import digest, md5, write_versioned
from lmkiln.recipe.code import code_hashes, has_users_modules
from lmkiln.recipe.opened import dependencies
from lmkiln.recipe.recipe import Recipe
from lmkiln.storage import results
from lmkiln.storage.objects import Store
from lmkiln.storage.remote import Unreachable
from lmkiln.storage.runs import RERUN_VARIABLE
from lmkiln.workspace import lockfile, paths

VERSION = 1
KEY_FILE = "part.json"

T = TypeVar("T")


class EarlierParts:
    """A `lmkiln.data.mixture.Reuse` for a stage's recipe. `lmkiln rerun` makes every part anew."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.root, self.store = recipe, Path(), Store(Path())

    def __call__(self, inputs: object, folder: Path, make: Callable[[], object]) -> None:
        # A part that was made before any file was opened has none of them in its key.
        for files in [self.recipe.opened, {}] if RERUN_VARIABLE not in os.environ else []:
            for part in self._parts.get(self._write_key(inputs, files, folder), []):
                if all(self._copy(name, folder / path) for path, name in part.items()):
                    say(f"{folder.name}: unchanged, and taken from an earlier result")
                    return
                shutil.rmtree(folder)
        shutil.rmtree(folder, ignore_errors=True)
        make()
        self._write_key(inputs, {}, folder)

    def _write_key(self, inputs: object, opened: Iterable[str], folder: Path) -> str:
        """Write a part's key, with all that the stage depends on so far. Returns its object."""
        files = dependencies(self.recipe.stage, opened)
        key = [inputs, self._code, files]
        write_versioned(folder / KEY_FILE, VERSION, {"inputs": digest(key)})
        return md5(folder / KEY_FILE)

    @cached_property
    def _code(self) -> object:
        """The stage's own code. That of a plugin is among the inputs of the part that runs it."""
        code = code_hashes(self.recipe.stage, self.root)
        return code, self.recipe.revision, self.recipe.custom if has_users_modules(code) else {}

    @cached_property
    def _parts(self) -> dict[str, list[dict[str, str]]]:
        """Each earlier part's objects by relative path, under the object of its key file."""
        stage, found = self.recipe.stage, dict[str, list[dict[str, str]]]()
        locked = lockfile.read_lock(paths.home()).get(stage, {})
        entries = [locked, *results.every_result(self.root, stage)]
        outputs = (name for entry in entries for name in lockfile.hashes(entry, "outs").values())
        for name in dict.fromkeys(outputs):
            parts: dict[str, dict[str, str]] = {}
            for path, file in self._trying(partial(self.store.listing, name)).items():
                part, _, within = path.partition("/")
                parts.setdefault(part, {})[within] = file
            for files in parts.values():
                found.setdefault(files.get(KEY_FILE, ""), []).append(files)
        return found

    def _copy(self, name: str, target: Path) -> bool:
        return self._trying(partial(self.store.copy, name, target))

    def _trying(self, fetch: Callable[[], T]) -> T:
        """Fetch something, from the cache alone once the remote has failed."""
        try:
            return fetch()
        except Unreachable as error:
            warn(f"Cannot look for prepared sources in shared storage ({error}). Going on.")
            self.store.remote = None
            return fetch()
