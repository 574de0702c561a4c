"""The stages that the first release lacked, when a recipe asks nothing of them.

Their outputs are then constant. So such a stage need not run, its inputs need not be fetched, and
a result from before it existed stays fresh: dvc.lock's other entries only gain that constant.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

from lmkiln.files import replacing_folder, to_json, write_bytes
from lmkiln.workspace import paths
from lmkiln.workspace.dvc_internals import folder_listing, listing_name, object_path

OUTPUTS = {
    "clean": paths.CLEANING,
    "describe": paths.DESCRIPTION,
    "conversations": paths.CONVERSATIONS,
    "chat": paths.CHAT,
}
READERS = {
    "clean": ("tokenizer", "tokenize", "describe"),
    "describe": ("report",),
    "conversations": ("chat",),
    "chat": ("evaluate", "sample", "export", "report"),
}
# A workspace may have had a stage of such a name first. These tell lmkiln's files from the user's.
MARKS = {
    **dict.fromkeys(("clean", "describe"), rb"paths\.CLEANING|artifacts/cleaning"),
    **dict.fromkeys(("conversations", "chat"), rb"paths\.CONVERSATIONS|artifacts/conversations"),
}
RECIPE = to_json({"version": 1, "settings": {"data": {}}, "code": {}}).encode()
CONTENT = to_json({"version": 1}).encode()  # of the one file


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def _only_file(folder: Path) -> str:
    return "metrics.json" if folder == paths.CHAT else "manifest.json"


def _object(path: Path) -> tuple[str, bytes]:
    """Return an idle output's name in DVC's cache, and what is stored under that."""
    if path.suffix:
        return _md5(CONTENT), CONTENT
    listing = folder_listing({_only_file(path): _md5(CONTENT)})
    return listing_name(listing), listing


HASHES = {str(path): _object(path)[0] for path in OUTPUTS.values()}


def knows(file: Path, stage: str) -> bool:
    """Return whether a workspace's file knows of lmkiln's stage of that name."""
    return file.exists() and bool(re.search(MARKS[stage], file.read_bytes()))


def is_idle(root: Path, stage: str) -> bool:
    recipe = root / paths.recipe_path(stage)
    return stage in OUTPUTS and recipe.exists() and recipe.read_bytes() == RECIPE


def output_item(stage: str) -> dict[str, Any]:
    """Return an idle stage's output as dvc.lock lists it."""
    path = OUTPUTS[stage]
    item = {"path": str(path), "hash": "md5", "md5": HASHES[str(path)], "size": len(CONTENT)}
    return item if path.suffix else item | {"nfiles": 1}


def entry_of(stage: str, command: str, deps: list[str], made: dict[str, str]) -> dict[str, Any]:
    """Return the dvc.lock entry that an idle stage would get. `made` has other outputs' hashes."""
    made = made | {str(paths.recipe_path(stage)): _md5(RECIPE)}
    items = [{"path": path, "hash": "md5", "md5": made.get(path)} for path in sorted(deps)]
    return {"cmd": command, "deps": items, "outs": [output_item(stage)]}


def place_output(root: Path, cache: Path, stage: str) -> None:
    """Write an idle stage's output to the workspace and to DVC's cache."""
    for name, content in ((_md5(CONTENT), CONTENT), _object(OUTPUTS[stage])):
        if not (cache / object_path(name)).exists():
            write_bytes(cache / object_path(name), content)
    if (path := root / OUTPUTS[stage]).suffix:
        write_bytes(path, CONTENT)
    else:
        with replacing_folder(path) as new:
            (new / _only_file(OUTPUTS[stage])).write_bytes(CONTENT)
