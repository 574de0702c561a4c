"""The user's files that a recipe reads, by path and hash, for checking a reproduction of it."""

import glob
import os
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path, PurePosixPath

from lmkiln.data.corpus.local import find_files, used_files
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, sha256
from lmkiln.pipeline.recipe.inputs import Hashes, data_section
from lmkiln.pipeline.recipe.params import Params

LISTED_FILES = 20  # a corpus of more is named only as a whole


def needs_of(params: Params, files: Mapping[str, Hashes]) -> Hashes:
    """Return each file's SHA-256, by its path from the workspace.

    A corpus's folder or glob has a hash too, of its listing: one file more gives another model.
    """
    corpora = {data_section(key): source for key, source in params.data.local_paths.items()}
    sources = corpora | {f"task {name}": file for name, file in params.eval.sources.items() if file}
    sources |= {
        "tokenizer": params.tokenizer.source,
        "model": params.model.init,
        "chat": params.chat.source,
    }
    needs = {}
    for section, hashes in files.items():
        source = PurePosixPath(sources[section])
        is_file = list(hashes) == [source.name]
        if section in corpora and not is_file:
            needs[str(source)] = digest(hashes)
        if section not in corpora or len(hashes) <= LISTED_FILES:
            plain = takewhile(lambda part: glob.escape(part) == part, source.parts)
            top = source.parent if is_file else PurePosixPath(*plain)
            needs |= {str(top / name): own for name, own in hashes.items()}
    return needs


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
    """Return a file's hash, or those of a corpus as training text and as validation text."""
    if path.is_file():
        return {sha256(path)}
    if not (files := find_files(str(path), Path())):
        return set()
    hashes = {name: sha256(file) for name, file in files.items()}
    return {digest(hashes), digest({name: hashes[name] for name in used_files(files)})}
