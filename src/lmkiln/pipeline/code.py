"""The code behind a stage's result: hashes of its module and of all that it imports from lmkiln.

Paths in dvc.yaml could not do this: an installed library is not in the workspace.
"""

import ast
import hashlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import lmkiln

LIBRARY = Path(lmkiln.__file__).parent.parent

# Code that moves results about or shows them, and has no say in what they are.
PLUMBING = (
    "lmkiln.pipeline",
    "lmkiln.console",
    "lmkiln.errors",
    "lmkiln.files",
    "lmkiln.processes",
    "lmkiln.checkpoint",
)
# Code that decides how to compute. Only the plan depends on it.
PLANNING = ("lmkiln.hardware", "lmkiln.tuning")
# Code that a stage reaches only through plumbing, or runs as a program of its own.
STARTED = {
    "train": ("lmkiln.training.loop",),
    "base": ("lmkiln.model.hf_weights", "lmkiln.model.hf_config"),
}


def code_hashes(stage: str, root: Path) -> dict[str, str]:
    skipped = PLUMBING if stage == "tune" else PLUMBING + PLANNING
    hashes: dict[str, str] = {}
    pending = [f"stages.{stage}", *STARTED.get(stage, ())]
    while pending:
        module = pending.pop()
        package = module.partition(".")[0]
        if package not in ("lmkiln", "stages") or f"{module}.".startswith(
            tuple(f"{s}." for s in skipped)
        ):
            continue
        name = module.replace(".", "/") + ".py"
        path = (LIBRARY if package == "lmkiln" else root) / name
        if name not in hashes and path.is_file():
            source = path.read_bytes().replace(b"\r\n", b"\n")
            hashes[name] = hashlib.sha256(source).hexdigest()[:16]
            pending += _imports(source, name)
    return dict(sorted(hashes.items()))


@cache
def _imports(source: bytes, name: str) -> tuple[str, ...]:
    return tuple(_walk(ast.parse(source, name)))


def _walk(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)  # may be modules
