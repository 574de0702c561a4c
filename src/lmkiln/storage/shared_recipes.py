"""Recipes in `<remote>/recipes/`, named by the hash that dvc.lock has for them.

From these, a clone that lacks the user's files learns which files its results were made from.
Nothing is looked up by a file's path, which another project on the remote may use too.
"""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmkiln.files import replacing, write_text
from lmkiln.recipe import inputs
from lmkiln.recipe.hashing import dvc_hash, memory_of
from lmkiln.recipe.opened import FETCHED, list_of
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipes import recipe_text, uncorrected, workspace_settings
from lmkiln.storage.remote import Remote
from lmkiln.workspace import lockfile, paths
from lmkiln.workspace.dvc_internals import listed_objects, object_path
from lmkiln.workspace.paths import recipe_path

PREFIX = "recipes"
OPENED = "opened"


def publish_recipe(root: Path, remote: Remote, stage: str) -> None:
    """Upload a stage's recipe, if it names any of the user's files."""
    path = root / recipe_path(stage)
    if path.exists() and json.loads(path.read_bytes())["settings"].get("files"):
        target = f"{PREFIX}/{dvc_hash(path.read_bytes().decode())}.json"
        if remote.sizes([target]) == [None]:
            remote.put(path, target)


def publish_opened(root: Path, remote: Remote, stage: str) -> None:
    """Upload the list of what the user's code opened in a stage, which is part of its recipe."""
    file = (
        list_of(path.read_bytes(), root) if (path := root / recipe_path(stage)).exists() else None
    )
    if file and remote.sizes([target := f"{OPENED}/{file.name}"]) == [None]:
        remote.put(file, target)


def fetch_opened(root: Path, remote: Remote) -> None:
    folder = paths.home(root) / paths.OPENED
    for name in remote.files(OPENED):
        if not any((place / name.name).exists() for place in (folder, folder / FETCHED)):
            with replacing(folder / FETCHED / name.name) as new:
                remote.get(f"{OPENED}/{name}", new)


def fetch_recipes(params: Params, root: Path, remote: Remote) -> None:
    """Fetch the recipes that dvc.lock names, for the stages whose files are not here."""
    lock = lockfile.read_lock(paths.home(root))
    for stage in {inputs.reader_of(section) for section in inputs.absent_sources(params, root)}:
        digest = lockfile.recipe_hash(lock, stage)
        if digest and not (target := paths.past_recipe(root, digest)).exists():
            text = _read(remote, f"{PREFIX}/{digest}.json") or _rebuilt(params, root, remote, stage)
            if text and dvc_hash(text) == digest:
                write_text(target, text)


def _rebuilt(params: Params, root: Path, remote: Remote, stage: str) -> str:
    """Guess a recipe that was never published, as after a plain `dvc push`.

    The text's manifest names its files. So may `sources/`, which lmkiln 0.1.0 kept by path.
    """
    files = inputs.present_hashes(params, root)
    for section, source in inputs.absent_sources(params, root).items():
        record = _text_manifest(root, remote) if section == "data" else None
        record = record or _read_json(remote, f"sources/{memory_of(source, root).name}")
        files[section] = (record or {}).get("files", {})
    locked = uncorrected(stage, settings := workspace_settings(params, root, files)[stage], root)
    return locked[1] if locked else recipe_text(stage, settings, root)


def _text_manifest(root: Path, remote: Remote) -> Any:
    made = lockfile.output_hashes(lockfile.read_lock(paths.home(root)))
    with suppress(ValueError, KeyError):  # absent or damaged
        files = listed_objects(_read(remote, object_path(made[str(paths.TEXT)])).encode())
        return _read_json(remote, object_path(files["manifest.json"]))
    return None


def _read_json(remote: Remote, path: str) -> Any:
    try:
        return json.loads(_read(remote, path))
    except ValueError:  # absent or damaged; the recipe's hash will then not match
        return None


def _read(remote: Remote, path: str) -> str:
    """Return a file's text, or "" if the remote has no such file."""
    if remote.sizes([path]) == [None]:
        return ""
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
        remote.get(path, copy := Path(folder, "copy"))
        return copy.read_bytes().decode(errors="replace")
