"""A recipe as others may see it, and the check that a reproduction of it has the user's files.

A report, a model card and an export are made to be shared, so they name no file of the user's. Each
source gets a plain name under `inputs/`, and is known by its hash.
"""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from lmkiln.data.corpus.layout import COMPRESSIONS, format_of
from lmkiln.data.corpus.local import find_files, used_files
from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, sha256
from lmkiln.recipe.hashing import Hashes

INPUTS = PurePosixPath("inputs")
SOURCE_KEYS = {"data": "source", "tokenizer": "source", "model": "init", "chat": "source"}


def shareable(recipe: Mapping[str, Any], files: Mapping[str, Hashes]) -> dict[str, Any]:
    """Rename a recipe's local sources, and add `files`: the SHA-256 that each should have.

    `files` is by section, as `input_hashes` gives it. A folder has the hash of its listing.
    """
    recipe, needs = copy.deepcopy(dict(recipe)), {}
    for section, hashes in files.items():
        holder, key = _place(recipe, section)
        task = section.removeprefix("task ") + "=" if section.startswith("task ") else ""
        written = PurePosixPath(holder[key].removeprefix(task))
        name = section.removesuffix(".source").replace(" ", "-").replace(".", "-")
        if list(hashes) == [written.name]:
            name += _extension(written)
            needs[str(INPUTS / name)] = hashes[written.name]
        else:
            needs[str(INPUTS / name)] = digest(hashes)
        holder[key] = f"{task}{INPUTS / name}"
    return recipe | ({"files": needs} if needs else {})


def _place(recipe: dict[str, Any], section: str) -> tuple[Any, str | int]:
    """Return the dict or list that holds a section's source, and its key there."""
    if section in SOURCE_KEYS:
        return recipe[section], SOURCE_KEYS[section]
    if section.startswith("task "):
        names = [entry.partition("=")[0] for entry in recipe["eval"]["tasks"]]
        return recipe["eval"]["tasks"], names.index(section.removeprefix("task "))
    *within, key = section.split(".")[1:]
    mix = {source["name"]: source for source in recipe["data"].get("mix", [])}
    return mix[within[1]] if within else recipe["data"], key


def _extension(path: PurePosixPath) -> str:
    """Return as much of a file's name as tells its format."""
    return format_of(path.name) + path.suffix.lower() * (path.suffix.lower() in COMPRESSIONS)


def require_needs(root: Path, needs: list[str]) -> None:
    """Refuse unless every PATH=SHA256 holds, for a workspace that is to be at `root`."""
    lacking = []
    for need in needs:
        name, _, wanted = need.rpartition("=")
        if not name or len(wanted) != 64:
            raise LmkilnError(f"--needs is {need}, and should be PATH=SHA256.")
        path = Path(os.path.normpath(root / Path(name).expanduser()))
        if wanted.lower() not in (found := _hashes_at(path)):
            lacking.append(f"  {wanted}  {path}{' (what is there differs)' * bool(found)}")
    if lacking:
        raise LmkilnError(
            "This recipe reads files that are not here. Bring them to these places, and give the "
            "commands again. Each has its SHA-256; a folder's is of its listing.\n"
            + "\n".join(lacking)
        )


def _hashes_at(path: Path) -> set[str]:
    """Return a file's hash, or a folder's as each kind of source would list it."""
    from lmkiln.data.chat.reading import chat_files  # slow to import, and seldom needed
    from lmkiln.interop.loading import model_files

    if path.is_file():
        return {sha256(path)}
    listings = [model_files(path)]
    with suppress(LmkilnError):  # it holds no text, or no conversations
        if files := find_files(str(path), Path()):
            listings += [files, used_files(files)]
            listings.append(chat_files(str(path), Path(), Tally()) or {})
    hashes = {file: sha256(file) for file in {x for files in listings for x in files.values()}}
    return {digest({name: hashes[x] for name, x in files.items()}) for files in listings if files}
