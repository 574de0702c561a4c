"""dvc.lock: the inputs and outputs that each stage last ran with."""

import copy
import io
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from lmkiln.console import warn
from lmkiln.files import digest, md5, write_text
from lmkiln.workspace import idle, paths
from lmkiln.workspace.dvc_internals import cache_folder, read_stages
from lmkiln.workspace.paths import recipe_path
from lmkiln.workspace.yaml_files import parse_yaml

Entry = dict[str, Any]  # one stage of dvc.lock


def read_lock(root: Path) -> dict[str, Entry]:
    """Read the entries. An idle stage's output is left out of `deps`, as before that stage was."""
    stages = _read(root)
    for reader in stages.keys() & set(chain(*idle.READERS.values())):
        deps = stages[reader].get("deps", [])
        deps[:] = [dep for dep in deps if (dep["path"], dep.get("md5")) not in idle.HASHES.items()]
    return stages


def _read(root: Path) -> dict[str, Entry]:
    path = root / paths.LOCK
    return copy.deepcopy(_parsed(path, path.read_bytes())) if path.exists() else {}


@lru_cache(maxsize=4)
def _parsed(path: Path, content: bytes) -> dict[str, Entry]:
    """Parse each content once: a run asks a hundred times, and ruamel.yaml is slow."""
    stages: dict[str, Entry] = (parse_yaml(content, path.name) or {}).get("stages", {})
    return stages


def install(root: Path, stage: str, entry: Entry) -> None:
    write_lock(root, read_lock(root) | {stage: entry})


def write_lock(root: Path, stages: dict[str, Entry]) -> None:
    write_text(root / paths.LOCK, lock_text(root, stages))


def lock_text(root: Path, stages: dict[str, Entry]) -> str:
    yaml, text, stages = YAML(), io.StringIO(), dict(stages)
    for reader, maker in _lacking_idle_deps(root, stages):
        deps = [*stages[reader].get("deps", []), idle.output_item(maker)]
        stages[reader] = stages[reader] | {"deps": deps}
    yaml.dump({"schema": "2.0", "stages": stages}, text)
    return text.getvalue()


def _lacking_idle_deps(root: Path, stages: dict[str, Entry]) -> list[tuple[str, str]]:
    """List each entry that lacks an idle stage's output among its `deps`, with that stage."""
    return [
        (reader, maker)
        for maker, readers in idle.READERS.items()
        if idle.knows(root / paths.GRAPH, maker)
        for reader in readers
        if reader in stages and str(idle.OUTPUTS[maker]) not in hashes(stages[reader], "deps")
    ]


def remove_if_empty(root: Path) -> None:
    """Remove what plain DVC leaves of dvc.lock if it is stopped while writing it."""
    if (lock := root / paths.LOCK).is_file() and not lock.stat().st_size:
        lock.unlink()
        warn(f"{lock} was left empty, and is removed. Finished results will be found again.")


def upgrade_lock(root: Path) -> None:
    """Give a dvc.lock from before the idle stages their entries, so that its results stay fresh."""
    if not (lacking := _lacking_idle_deps(root, _read(root))):
        return
    stages, graph, cache = read_lock(root), read_stages(root), cache_folder(root)
    makers = {maker for _, maker in lacking}
    makers |= {maker for maker, readers in idle.READERS.items() if makers & set(readers)}
    for stage in idle.OUTPUTS:
        if stage in graph and stage not in stages and stage in makers:
            spec = graph[stage]
            stages[stage] = idle.entry_of(stage, spec.command, spec.deps, output_hashes(stages))
            idle.place_output(root, cache, stage)
    write_lock(root, stages)


def hashes(entry: Entry, kind: str) -> dict[str, str]:
    """Return an entry's `deps` or `outs`, by path."""
    return {item["path"]: item.get("md5") for item in entry.get(kind, [])}


def output_hashes(lock: dict[str, Entry]) -> dict[str, str]:
    """Return the hash of every stage's outputs, by path."""
    return {path: name for entry in lock.values() for path, name in hashes(entry, "outs").items()}


def run_name(root: Path, lock: dict[str, Entry], *, is_whole: bool = False) -> str | None:
    """Name a run by its model, and by all that those entries made from it. None without a model.

    The report has the name, and may be written before the export. So the export's recipe stands
    for that, in any run that `is_whole`: one that gets as far as either.
    """
    makers = {Path(path): stage for stage, entry in lock.items() for path in hashes(entry, "outs")}
    if paths.MODEL not in makers:
        return None
    later = (makers[x] for x in (paths.CHAT, paths.EVAL_METRICS, paths.SAMPLES) if x in makers)
    made = {stage: hashes(lock[stage], "outs") for stage in later}
    rest: list[object] = [
        [outs, recipe_hash(lock, stage)]
        for stage, outs in made.items()
        if not outs.items() <= idle.HASHES.items()
    ]
    export = root / recipe_path("export")
    if (is_whole or makers.keys() & {paths.EXPORT, paths.REPORT}) and export.exists():
        rest.append(md5(export))
    model = digest(hashes(lock[makers[paths.MODEL]], "outs"))
    return f"run-{model[:6]}" + f"-{digest(rest)[:6]}" * bool(rest)


def present_run_name(root: Path = Path()) -> str | None:
    """Return the name that `lmkiln runs` gives to the results that dvc.lock has."""
    return run_name(root, read_lock(root), is_whole=True)


def recipe_hash(lock: dict[str, Entry], stage: str) -> str | None:
    """Return the hash of the recipe that a stage last ran with."""
    return hashes(lock.get(stage, {}), "deps").get(str(recipe_path(stage)))
