"""How lmkiln 0.1.0 wrote recipes, so that its results are still found.

It named a stage's code by the byte hashes of the files that the stage imported. dvc.lock, DVC's run
cache, checkpoints and remotes are all keyed by that text, so revision 1 is spelt that way for good.
first_release.json is frozen: it has that release's keys, and each module's hash and imports.
"""

import ast
import hashlib
import json
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypedDict

from lmkiln.plugins.syntax import parse
from lmkiln.recipe.hashing import Hashes
from lmkiln.recipe.imports import is_within
from lmkiln.recipe.shipped import edited_modules

STAGES = (
    *("base", "tasks", "download", "tokenizer", "tokenize", "tune"),
    *("train", "evaluate", "sample", "export", "report"),
)
_PLANNING = ("lmkiln.hardware", "lmkiln.tuning")
_STARTED = {
    "train": ("lmkiln.training.loop",),
    "base": ("lmkiln.model.hf_weights", "lmkiln.model.hf_config"),
}


class Edit(TypedDict):
    """A stage that the user had edited under that release."""

    modules: Hashes  # the user's code, by syntax tree
    spelling: Hashes  # what recipes called it


@cache
def _frozen() -> Any:
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())


def first_keys(section: str) -> list[str]:
    keys: list[str] = _frozen()["keys"].get(section, [])
    return keys


def spelling(stage: str, root: Path | None = None) -> Hashes:
    """Name a stage's code as that release did: with a workspace's stage files, or with its own."""
    hashes: Hashes = {}
    pending = [f"stages.{stage}", *_STARTED.get(stage, ())]
    while pending:
        module = pending.pop()
        name = module.replace(".", "/") + ".py"
        if name in hashes or (stage != "tune" and is_within(module, _PLANNING)):
            continue
        if root and module.startswith("stages.") and (root / name).is_file():
            content = (root / name).read_bytes().replace(b"\r\n", b"\n")
            hashes[name] = hashlib.sha256(content).hexdigest()[:16]
            pending += _imports(parse(content, name))
        elif module in _frozen()["modules"]:
            hashes[name], *imports = _frozen()["modules"][module]
            pending += imports
    return dict(sorted(hashes.items()))


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def edits(root: Path) -> dict[str, Edit]:
    """Find the edited stages of a workspace whose files are as that release last saw them."""
    found = {
        stage: Edit(modules=edited_modules(stage, root)[0], spelling=spelling(stage, root))
        for stage in STAGES
    }
    return {s: edit for s, edit in found.items() if edit != Edit(modules={}, spelling=spelling(s))}


def warn_of_unrecorded(found: dict[str, Edit]) -> None:
    """Name the modules that earlier results are assumed to have been made with."""
    for stage, edit in found.items():
        if unseen := sorted(edit["modules"].keys() - edit["spelling"].keys()):
            print(
                f"warning: The earlier lmkiln kept no record of {', '.join(unseen)}, so {stage} is "
                f"taken to have run with what is there now. If not: `lmkiln rerun {stage}`.",
                file=sys.stderr,
            )
