"""A recipe as others may see it, and the check that a reproduction of it has the user's files.

A report, a model card and an export are made to be shared, so they name no file of the user's. Each
source gets a plain name under `inputs/`, and is known by its hash.
"""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from lmkiln.data.corpus.layout import COMPRESSIONS, format_of
from lmkiln.data.corpus.local import find_files, used_files
from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, sha256
from lmkiln.recipe.params import Params
from lmkiln.recipe.sources import Files, Hashes

INPUTS = PurePosixPath("inputs")


def shareable(params: Params, files: Files) -> tuple[Params, Hashes]:
    """Rename the local sources, and return the SHA-256 that each should have, by its new name.

    A folder has the hash of its listing.
    """
    content, needs = params.model_dump(), {}
    for source, hashes in files.items():
        name = re.sub(r"\.(source|init)$", "", source.key).replace("eval.tasks.", "task-")
        name, written = str(INPUTS / name.replace(".", "-")), PurePosixPath(source.path)
        is_one_file = list(hashes) == [written.name]
        name += _extension(written) if is_one_file else ""
        needs[name] = hashes[written.name] if is_one_file else digest(hashes)
        section, *within, leaf = source.key.split(".")
        if section == "eval":
            tasks = content["eval"]["tasks"]
            tasks[tasks.index(f"{leaf}={source.path}")] = f"{leaf}={name}"
        else:
            mix = {item["name"]: item for item in content["data"]["mix"]}
            (mix[within[1]] if within else content[section])[leaf] = name
    # Only the names differ, so the rules between the sections need no second check.
    renamed = {x.section: type(getattr(params, x.section))(**content[x.section]) for x in files}
    return params.model_copy(update=renamed), needs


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
    listings = []
    with suppress(LmkilnError):  # its config.json is not a model's
        listings.append(model_files(path))
    with suppress(LmkilnError):  # it holds no text, or no conversations
        if files := find_files(str(path), Path()):
            listings += [files, used_files(files)]
            listings.append(chat_files(str(path), Path(), Tally()) or {})
    hashes = {file: sha256(file) for file in {x for files in listings for x in files.values()}}
    return {digest({name: hashes[x] for name, x in files.items()}) for files in listings if files}
