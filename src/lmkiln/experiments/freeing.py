"""`lmkiln clean --keep`: find the files that only the worse runs need, here and in shared storage.

A run's record always stays. Where other projects may keep files, in shared storage or in a shared
cache, only weights are removed: any other file may be the very same as one of theirs.
"""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lmkiln.drive import discard
from lmkiln.experiments import journal, records
from lmkiln.experiments.comparison import rankings
from lmkiln.experiments.records import Run
from lmkiln.files import md5
from lmkiln.storage import results, runs
from lmkiln.storage.objects import Store
from lmkiln.storage.runs import progress_records
from lmkiln.workspace import lockfile, paths
from lmkiln.workspace.dvc_internals import LISTING, object_path
from lmkiln.workspace.template import project_of

WEIGHTS = (".safetensors", ".gguf", ".bin")


@dataclass(frozen=True)
class Freeing:
    best: list[Run]
    in_use: list[Run]  # not among the best, and kept since the workspace holds them now
    freed: list[Run]
    here: dict[Path, int]  # files, with their sizes
    shared: dict[str, int]  # likewise, by path in the remote


def plan_freeing(store: Store, keep: int, *, shared: bool) -> Freeing:
    """Choose what goes if the project's best `keep` runs of each ranking stay."""
    root, project = store.root, project_of(store.root)
    journal.list_runs(root)  # which fetches the remote's records
    everyones = records.read_runs(root)
    own = [run for run in everyones if run.project == project]
    ranked = rankings([run for run in own if store.listing(run.model[0])]).values()
    best = [run for ranking in ranked for run in ranking[:keep]]
    present = lockfile.output_hashes(lockfile.read_lock(root))
    rest = [run for run in own if run not in best]
    in_use = [run for run in rest if run.outputs.items() <= present.items()]
    worse = [run for run in rest if run not in in_use]

    if store.is_cache_shared:
        everyones += [
            x for x in records.read_folder(store.cache / records.PREFIX) if x.project != project
        ]
    needed = {*present.values(), *_outputs(run for run in everyones if run not in worse)}
    needed.update(name for run in runs.unfinished_runs(root) for name in run.needs)
    going = _only_in(store, worse, needed, weights_only=store.is_cache_shared)
    cached = [store.cache / object_path(name) for name in going]
    here = {x: x.stat().st_size for x in (*cached, *_copies(root, worse, going)) if x.exists()}

    there: dict[str, int] = {}
    if shared and (remote := store.remote):
        needed.update(name for record in progress_records(remote).values() for name in record.needs)
        needed |= results.published_outputs(remote) - _outputs(own)  # of runs that have no record
        files = [*map(object_path, _only_in(store, worse, needed, weights_only=True))]
        there = {x: n for x, n in zip(files, remote.sizes(files), strict=True) if n is not None}
    touched = {*there, *(object_path(x) for x in going if store.cache / object_path(x) in here)}
    freed = [run for run in worse if touched & {*map(object_path, run.outputs.values())}]
    return Freeing(best, in_use, freed, here, there)


def free(store: Store, freeing: Freeing) -> None:
    for path in freeing.here:
        discard(path)
        path.unlink(missing_ok=True)
    for run in freeing.freed:
        kept = store.root / paths.KEPT / run.name
        if kept.is_dir() and not any(path.is_file() for path in kept.rglob("*")):
            shutil.rmtree(kept)
    if remote := store.remote:
        for name in freeing.shared:
            remote.remove_file(name)


def _outputs(some: Iterable[Run]) -> set[str]:
    return {name for run in some for name in run.outputs.values()}


def _only_in(store: Store, worse: list[Run], needed: set[str], *, weights_only: bool) -> list[str]:
    """List the objects of those runs that no needed output has.

    Listings come first, since DVC takes a listing as proof of the folder's files.
    """
    outputs = {name: path for run in worse for path, name in run.outputs.items()}
    if weights_only:
        needed = needed | {name for name, path in outputs.items() if not journal.is_trained(path)}
    held = needed | {file for name in needed for file in store.listing(name).values()}
    tops, files = [], []
    for name in sorted(outputs.keys() - needed):
        listed = store.listing(name).items()
        own = [
            x
            for path, x in listed
            if x not in held and (path.endswith(WEIGHTS) or not weights_only)
        ]
        if name not in held and (own or not weights_only):
            tops.append(name)
            files += own
    return list(dict.fromkeys(sorted(tops, key=lambda name: not name.endswith(LISTING)) + files))


def _copies(root: Path, worse: list[Run], going: list[str]) -> list[Path]:
    """List the copies of those objects that sweeps and flows have left in the workspace."""
    folders = [root / paths.KEPT / run.name for run in worse]
    scratch = lockfile.output_hashes(lockfile.read_lock(root / paths.SCRATCH))
    whole = [root / paths.SCRATCH / path for path, name in scratch.items() if name in going]
    found = [x for top in folders for x in top.rglob("*") if x.is_file() and md5(x) in going]
    return found + [x for top in whole for x in (top, *top.rglob("*")) if x.is_file()]
