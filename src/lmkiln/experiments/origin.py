"""The recipe and the scores of a model that lies in the workspace that made it."""

import json
from pathlib import Path
from typing import Any

from lmkiln.recipe.code import read_plugins
from lmkiln.recipe.recipe import VERSION
from lmkiln.report.reproducing import with_code
from lmkiln.workspace import lockfile, paths

Origin = tuple[dict[str, Any], dict[str, Any]]


def origin_of(model: Path) -> Origin | None:
    """Return them as the report has them, provided that the report is of the present outputs."""
    model = model.resolve()
    root = next((x.parent for x in model.parents if x.name == paths.ARTIFACTS.name), None)
    if root is None or not (root / paths.EVAL_METRICS).exists():
        return None
    place, lock = model.relative_to(root), lockfile.read_lock(root)
    is_export = place.parent == paths.EXPORT
    read, made = lockfile.hashes(lock.get("report", {}), "deps"), lockfile.output_hashes(lock)
    read |= lockfile.hashes(lock.get("export", {}), "deps") if is_export else {}
    is_current = all(made.get(path, md5) == md5 for path, md5 in read.items())
    stored = paths.past_recipe(root, lockfile.recipe_hash(lock, "report") or "")
    if not (
        is_current and stored.exists() and (is_export or place in (paths.MODEL, paths.CHAT_MODEL))
    ):
        return None
    if (written := json.loads(stored.read_bytes()))["version"] != VERSION:
        return None
    recipe: dict[str, Any] = written["settings"]
    recipe = with_code(recipe, read_plugins(recipe, root).values())
    scores = json.loads((root / paths.EVAL_METRICS).read_bytes())
    if "chat" not in recipe:
        return recipe, scores
    tuned = scores.pop("chat")
    if place == paths.MODEL:
        del recipe["chat"]
    return recipe, tuned if "chat" in recipe else scores
