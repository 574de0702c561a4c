"""Push a finished stage to shared storage: its files first, and last the record that they exist."""

from pathlib import Path

from lmkiln.console import detail, warn
from lmkiln.storage import mirror, objects, results, runs
from lmkiln.storage.remote import Remote
from lmkiln.storage.shared_recipes import publish_opened, publish_recipe
from lmkiln.workspace import dvc, dvc_internals, lockfile, paths
from lmkiln.workspace.graph import Graph, maker_of, training_stages


def publish_stage(root: Path, remote: Remote, cache: Path, graph: Graph, stage: str) -> None:
    """Publish a stage's current result, or repair it. Without its files, nothing is promised."""
    lock, outputs = lockfile.read_lock(root), graph[stage].pushed
    trains, tuner = stage == maker_of(graph, paths.MODEL), maker_of(graph, paths.PLAN)
    entry, key = lock[stage], results.entry_key(lock[stage])
    pending = results.unpublished(root, remote, stage, key)
    is_new = entry in pending.values()
    missing = objects.missing(remote, cache, objects.named(entry, outputs))
    if not objects.in_cache(cache, missing):
        dvc_internals.refill_cache(root, stage)
    if not objects.in_cache(cache, missing):
        return  # a machine that needs them runs the stage
    if is_new:
        detail(f"Pushing {stage}.")
    elif missing:
        warn(f"Shared storage has lost files of {stage}. Restoring them from this machine.")
    if is_new or missing:
        # No machine takes another's plan, but a plain `dvc pull` fails without it.
        plan = trains and tuner in lock and (root / paths.PLAN).exists()
        dvc.ask(root, "push", "--run-cache", stage, *([tuner] if plan else []))
        if not objects.complete(remote, cache, objects.named(entry, outputs)):
            warn(f"{stage} is not in shared storage: this machine lacks a sound copy of its files.")
            return
    publish_recipe(root, remote, stage)
    publish_opened(root, remote, stage)
    for path, result in pending.items():
        if result == entry or objects.complete(remote, cache, objects.named(result, outputs)):
            results.publish(remote, path)
    if stage in training_stages(graph):
        for run in runs.finished_runs(root):
            mirror.remove_run(remote, run.name)
            runs.remove_run(run)
