"""What a run exchanges with shared storage: finished stages, and their recipes.

From `<remote>/recipes/`, a clone that lacks the user's files learns which files its results were
made from. Nothing is looked up by a file's path, which another project on the remote may use too.
"""

import json
from contextlib import suppress
from pathlib import Path

from lmkiln.console import detail, warn
from lmkiln.files import text_md5, write_bytes, write_text
from lmkiln.migrations.recipes import released_recipes, released_source_record
from lmkiln.pipeline.recipes import recipe_texts, runs_users_code
from lmkiln.recipe import opened
from lmkiln.recipe.params import Params
from lmkiln.recipe.sources import LocalSource, absent_sources, local_sources, source_hashes
from lmkiln.storage import mirror, objects, results, runs
from lmkiln.storage.remote import Remote
from lmkiln.workspace import dvc, dvc_internals, lockfile, paths
from lmkiln.workspace.graph import Graph, maker_of, training_stages

RECIPES, OPENED = "recipes", "opened"  # folders of the remote


def publish_stage(root: Path, remote: Remote, cache: Path, graph: Graph, stage: str) -> None:
    """Push or repair a stage's result: its files first, and last the record that they exist."""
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
            warn(
                f"{stage} is not in shared storage: this machine lacks an intact copy of its files."
            )
            return
    if (recipe := root / paths.recipe_path(stage)).exists():
        if json.loads(text := recipe.read_bytes())["settings"].get("files"):
            remote.put_new(recipe, f"{RECIPES}/{text_md5(text)}.json")
        if file := opened.list_of(text, root):
            remote.put_new(file, f"{OPENED}/{file.name}")
    for path, result in pending.items():
        if result == entry or objects.complete(remote, cache, objects.named(result, outputs)):
            results.publish(remote, path)
    if stage in training_stages(graph):
        for run in runs.finished_runs(root):
            mirror.remove_replaced_run(remote, run.name)
            runs.remove_run(run)


def fetch_recipes(params: Params, root: Path, remote: Remote) -> None:
    """Fetch what this machine needs to write the same recipes as the one that made the results."""
    if runs_users_code(params, root):
        remote.fetch_new(OPENED, paths.home(root) / paths.OPENED / opened.FETCHED)
    lock, absent = lockfile.read_lock(paths.home(root)), absent_sources(params.model_dump(), root)
    for stage in {source.stage for source in absent}:
        digest = lockfile.recipe_hash(lock, stage)
        if not digest or (target := paths.past_recipe(root, digest)).exists():
            continue
        if (stored := remote.read(f"{RECIPES}/{digest}.json")) and text_md5(stored) == digest:
            write_bytes(target, stored)
            continue
        # It was never published, as after a plain `dvc push`. Make a guess, and check its hash.
        files = {
            x: _guessed_files(x, root, remote) if x in absent else source_hashes(x, root)
            for x in local_sources(params.model_dump())
        }
        texts = recipe_texts(params, root, files)
        for text in (texts[stage], *(x.text for x in released_recipes(stage, texts))):
            if text_md5(text) == digest:
                write_text(target, text)


def _guessed_files(source: LocalSource, root: Path, remote: Remote) -> dict[str, str]:
    """Return the files that the text's manifest names."""
    made = lockfile.output_hashes(lockfile.read_lock(paths.home(root)))
    manifest = paths.TEXT / "manifest.json"
    stored = objects.Store(root).read(made, manifest) if source.key == "data.source" else None
    with suppress(ValueError, KeyError):  # absent or damaged
        return dict(json.loads(stored or released_source_record(source, root, remote))["files"])
    return {}
