"""dvc.lock: the inputs and outputs that each stage last ran with."""

import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

from lmkiln.console import warn
from lmkiln.files import digest, md5, write_text
from lmkiln.workspace import paths
from lmkiln.workspace.paths import recipe_path
from lmkiln.workspace.yaml_files import dump_yaml, parse_yaml

Entry = dict[str, Any]  # one stage of dvc.lock


def read_lock(root: Path) -> dict[str, Entry]:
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
    write_text(root / paths.LOCK, lock_text(stages))


def lock_text(stages: dict[str, Entry]) -> str:
    return dump_yaml({"schema": "2.0", "stages": stages})


def remove_if_empty(root: Path) -> None:
    """Remove what plain DVC leaves of dvc.lock if it is stopped while writing it."""
    if (lock := root / paths.LOCK).is_file() and not lock.stat().st_size:
        lock.unlink()
        warn(f"{lock} was left empty, and is removed. Finished results will be found again.")


def hashes(entry: Entry, kind: str) -> dict[str, str]:
    """Return an entry's `deps` or `outs`, by path."""
    return {item["path"]: item.get("md5") for item in entry.get(kind, [])}


def output_hashes(lock: dict[str, Entry]) -> dict[str, str]:
    """Return the hash of every stage's outputs, by path."""
    return {path: name for entry in lock.values() for path, name in hashes(entry, "outs").items()}


def tuned_outputs(*entries: Entry) -> list[Path]:
    """List the post-training outputs that have a model. Without a source, there is one file."""
    made = {
        Path(x["path"])
        for entry in entries
        for x in entry.get("outs", [])
        if x.get("nfiles", 0) > 1
    }
    return [folder for folder in paths.TUNED.values() if folder in made]


def run_name(root: Path, lock: dict[str, Entry], *, is_whole: bool = False) -> str | None:
    """Name a run by its model, and by all that those entries made from it. None without a model.

    The report shows the name, and may be written before the export. So the name takes the
    export's recipe in place of its output, if the run `is_whole` or has reached either stage.
    """
    makers = {Path(path): stage for stage, entry in lock.items() for path in hashes(entry, "outs")}
    if paths.MODEL not in makers:
        return None
    later = [makers[folder] for folder in tuned_outputs(*lock.values())]
    later += [makers[path] for path in (paths.EVAL_METRICS, paths.SAMPLES) if path in makers]
    rest: list[object] = [[hashes(lock[x], "outs"), recipe_hash(lock, x)] for x in later]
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
