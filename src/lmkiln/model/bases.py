"""A model that stores only its adapters, and refers to its base for the rest.

The base is another model's folder, which may have a base of its own. The reference is a relative
path and a hash. A copy that is to stand alone has its base within it, in `base/`.
"""

import os
from functools import lru_cache
from pathlib import Path

from lmkiln.errors import LmkilnError
from lmkiln.files import digest, read_versioned, sha256
from lmkiln.model.shape import VERSION

WEIGHTS, WITHIN = "model.safetensors", "base"


def reference_to(base: Path, folder: Path) -> dict[str, str]:
    """Return what the config.json in `folder` says of its base."""
    return {"folder": os.path.relpath(base, folder), "hash": _hash(base)}


def reference_in(folder: Path) -> dict[str, str] | None:
    return read_versioned(folder / "config.json", VERSION).get("base")


def with_bases(folder: Path) -> list[Path]:
    """List the folders that make up a model, from the one that is whole to its own."""
    if not (reference := reference_in(folder)):
        return [folder]
    beside = folder / reference["folder"]
    for base in (folder / WITHIN, Path(os.path.normpath(beside.absolute())), beside):
        if (base / WEIGHTS).is_file() and _hash(base) == reference["hash"]:
            return [*with_bases(base), folder]
    fault = "has changed" if (beside / WEIGHTS).is_file() else "is missing"
    raise LmkilnError(
        f"{folder} has only what was trained on top of {os.path.normpath(beside)}, which {fault}. "
        "In its workspace, `lmkiln runs --get RUN` copies a model together with its base."
    )


def _hash(folder: Path) -> str:
    files = (folder / name for name in ("config.json", WEIGHTS))
    return digest([_file_hash(x.resolve(), x.stat().st_ino, x.stat().st_ctime_ns) for x in files])


@lru_cache(maxsize=16)
def _file_hash(path: Path, *stamp: int) -> str:
    return sha256(path)
