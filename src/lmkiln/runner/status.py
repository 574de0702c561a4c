"""Which stages the next run will redo, and why.

`dvc status` cannot know: it sees the recipe files as they were last written, not as they will be.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmkiln.files import text_md5, to_json
from lmkiln.migrations.results import fault_of
from lmkiln.migrations.workspace import rekey_lock
from lmkiln.pipeline.recipes import SETTINGS, recipe_texts
from lmkiln.recipe.code import changed_modules
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import VERSION
from lmkiln.workspace import dvc_internals, paths
from lmkiln.workspace.dvc import has_remote
from lmkiln.workspace.graph import (
    needed_outputs,
    read_graph,
    upstream,
)
from lmkiln.workspace.lockfile import Entry, read_lock, recipe_hash

CORRECTED = "lmkiln has corrected a fault: "


def stale_reasons(params: Params, root: Path, fingerprint: str) -> dict[str, list[str]]:
    """Return why each stage is stale: no reasons if it is up to date, or always runs."""
    rekey_lock(root, recipes := recipe_texts(params, root))
    graph, changes = read_graph(root), dvc_internals.changes(root)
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
            found += _recipe_changes(root, name, locked, recipes)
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


def _recipe_changes(
    root: Path, stage: str, lock: dict[str, Entry], texts: dict[str, str]
) -> Iterator[str]:
    text = texts[paths.recipe_path(stage).stem]
    if (recorded := recipe_hash(lock, stage)) == text_md5(text):
        return
    if fault := fault_of(stage, lock[stage], texts, root):
        yield CORRECTED + fault
        return
    past = paths.past_recipe(root, recorded or "")
    old, new = json.loads(past.read_bytes()) if past.exists() else {}, json.loads(text)
    if old.get("version") != VERSION:
        yield "its recipe differs from one that was run elsewhere, or by an earlier lmkiln"
        return
    if old["revision"] < new["revision"]:
        yield from (CORRECTED + x for x in SETTINGS[stage].corrections[old["revision"] - 1 :])
    then, now = (x["settings"].pop("files", {}) | x.get("opened", {}) for x in (old, new))
    if "opened" not in new:  # under another recipe, it is yet to be seen what is opened
        now |= old.get("opened", {})
    touched = sorted({name for name, _ in then.items() ^ now.items()})
    for name in touched[:5]:
        yield f"{name} {'added' if name not in then else 'edited' if name in now else 'removed'}"
    if touched[5:]:
        yield f"{len(touched) - 5:,} more files"
    for section in new["settings"] | old["settings"]:
        earlier, values = (x["settings"].get(section, {}) for x in (old, new))
        for key in values | earlier:
            before, after = (keys.get(key, "unused") for keys in (earlier, values))
            if before != after:
                yield f"{section}.{key}: {_brief(before)} -> {_brief(after)}"
    yield from (f"{name} changed" for name in changed_modules(old["code"], new["code"]))


def _brief(value: object) -> str:
    return value if isinstance(value, str) else " ".join(to_json(value).split())
