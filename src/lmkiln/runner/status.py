"""Which stages the next run will redo, and why.

`dvc status` cannot know: it sees the recipe files as they were last written, not as they will be.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmkiln.files import to_json
from lmkiln.recipe.code import changed_modules
from lmkiln.recipe.hashing import dvc_hash
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipes import corrections_since, recipe_texts
from lmkiln.workspace import dvc, paths
from lmkiln.workspace.dvc import has_remote
from lmkiln.workspace.graph import (
    needed_outputs,
    read_graph,
    upstream,
)
from lmkiln.workspace.lockfile import Entry, read_lock, recipe_hash


def stale_reasons(params: Params, root: Path, fingerprint: str) -> dict[str, list[str]]:
    """Return why each stage is stale: no reasons if it is up to date, or always runs."""
    graph, recipes, changes = read_graph(root), recipe_texts(params, root), dvc.status(root)
    locked, shared = read_lock(root), has_remote(root)
    reasons: dict[str, list[str]] = {}
    for name, stage in graph.items():
        if stage.always_runs:
            continue
        if name not in locked:
            reasons[name] = ["has not run"]
            continue
        found = reasons[name] = list(_file_changes(changes.get(name, []), shared))
        if (recipe := paths.recipe_path(name)).stem in recipes and str(recipe) in stage.deps:
            found += _recipe_changes(root, name, locked, recipes[recipe.stem])
        if str(paths.PROBE) in stage.deps and _probed_fingerprint(root) != fingerprint:
            found.append("this is another machine")
        for earlier in upstream(graph, name):
            # The workload changes only with the recipe of the stage that reads it.
            only_workload = needed_outputs(graph, earlier, name) == [str(paths.WORKLOAD)]
            if reasons.get(earlier) and not only_workload:
                found.append(f"follows {earlier}")
    return reasons


def _probed_fingerprint(root: Path) -> str | None:
    path = root / paths.PROBE
    return json.loads(path.read_bytes())["fingerprint"] if path.exists() else None


def _file_changes(entries: list[Any], shared: bool) -> Iterator[str]:
    for entry in entries:
        if isinstance(entry, str):
            yield entry
            continue
        for files in entry.values():
            for path, change in files.items():
                unfetched = shared and change in ("deleted", "not in cache")
                if Path(path).parent != paths.RECIPES and not unfetched:
                    yield f"{path} is {change}"


def _recipe_changes(root: Path, stage: str, lock: dict[str, Entry], text: str) -> Iterator[str]:
    if (recorded := recipe_hash(lock, stage)) == dvc_hash(text):
        return
    if faults := corrections_since(stage, text, root):
        yield from (f"lmkiln has corrected a fault: {fault}" for fault in faults)
        return
    if not recorded or not (past := paths.past_recipe(root, recorded)).exists():
        yield "its recipe differs from one that was run elsewhere"
        return
    old, new = json.loads(past.read_bytes()), json.loads(text)
    then, now = (x["settings"].pop("files", {}) | x.get("opened", {}) for x in (old, new))
    if "opened" not in new:  # under another recipe, it is yet to be seen what is opened
        now |= old.get("opened", {})
    touched = sorted({name for name, _ in then.items() ^ now.items()})
    for name in touched[:5]:
        yield f"{name} {'added' if name not in then else 'edited' if name in now else 'removed'}"
    if touched[5:]:
        yield f"{len(touched) - 5:,} more files"
    for section, values in new["settings"].items():
        earlier = old["settings"].get(section, {})
        for key in values | earlier:
            before, after = (keys.get(key, "default") for keys in (earlier, values))
            if before != after:
                yield f"{section}.{key}: {_brief(before)} -> {_brief(after)}"
    if old["code"] != new["code"]:
        for name in changed_modules(stage, root, old["code"], new["code"]) or ["lmkiln"]:
            yield f"{name} changed"


def _brief(value: object) -> str:
    return value if isinstance(value, str) else " ".join(to_json(value).split())
