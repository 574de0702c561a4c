"""`lmkiln remote`, `results` and `clean`."""

import sys
from pathlib import Path

from rich.prompt import Confirm

from lmkiln.console import printable, say, size, table, warn
from lmkiln.errors import LmkilnError, suggest
from lmkiln.experiments.freeing import free, plan_freeing
from lmkiln.runner.executor import Executor
from lmkiln.runner.workspaces import find_workspace, ready_workspace
from lmkiln.storage import mirror, runs
from lmkiln.storage.objects import Store
from lmkiln.storage.remote import Remote, Unreachable, open_remote, set_remote
from lmkiln.storage.runs import progress_records
from lmkiln.workspace import dvc, paths
from lmkiln.workspace.dvc import has_remote
from lmkiln.workspace.graph import machine_stages, named_stages, read_graph
from lmkiln.workspace.locks import exclusive


def remote(url: str, endpoint_url: str | None) -> None:
    root = find_workspace()
    dvc.allow_missing_git(root)
    say(f"Shared storage is {set_remote(root, url, endpoint_url)}, recorded in .dvc/config.")
    try:
        mirror.stored_checkpoints(Remote(root))
    except Unreachable as error:
        warn(f"It cannot be read now ({error}). Check the address and the credentials.")


def results(stage: str, use: int | None) -> None:
    root = ready_workspace(stage)
    graph = read_graph(root)
    if stage not in graph:
        raise LmkilnError(f"Name one of: {', '.join(named_stages(graph, stage))}.")
    if stage in machine_stages(graph):
        raise LmkilnError(f"{stage} belongs to one machine, and keeps no earlier results.")
    with exclusive(root):
        executor = Executor(root, may_run=False)
        if use is not None:
            executor.restore(stage, use)
        known = executor.known_results(stage)
    rows = [("result", "hash", "size", "")]
    for number, entry in enumerate(known, start=1):
        n_bytes = sum(out.get("size", 0) for out in entry["outs"])
        note = "current" if number == len(known) else ""
        rows.append(
            (str(number), " ".join(out["md5"][:6] for out in entry["outs"]), size(n_bytes), note)
        )
    table(rows if known else [(f"{stage} has no result for this recipe.",)])


def clean(
    names: list[str], everything: bool, shared: bool, keep: int | None, dry_run: bool, yes: bool
) -> None:
    root = find_workspace()
    if shared and not has_remote(root):
        raise LmkilnError("--shared needs a remote. Set one with `lmkiln remote URL`.")
    if keep is None and (dry_run or yes):
        raise LmkilnError("--dry-run and --yes go with --keep.")
    if keep is None:
        _remove_unfinished(root, names, everything, shared)
    elif keep < 0 or names or everything:
        raise LmkilnError("--keep takes a number from 0 up, and neither RUN nor --all.")
    else:
        with exclusive(root), exclusive(root / paths.SCRATCH):
            _free(Store(root), keep, shared=shared, dry_run=dry_run, asks=not yes)


def _free(store: Store, keep: int, *, shared: bool, dry_run: bool, asks: bool) -> None:
    try:
        plan = plan_freeing(store, keep, shared=shared)
    except Unreachable:
        if shared:
            raise
        store.remote = None  # then the best are chosen among the runs that are here
        plan = plan_freeing(store, keep, shared=False)
    fates = {"stays": plan.best, "stays, as the workspace's own": plan.in_use, "goes": plan.freed}
    if rows := [
        (run.name, fate, printable(run.note)) for fate, own in fates.items() for run in own
    ]:
        table(rows)
    gained = f"{size(sum(plan.here.values()))} here"
    gained += f" and {size(sum(plan.shared.values()))} in shared storage" * shared
    if not (plan.here or plan.shared):
        say("There is nothing to free.")
        return
    say(f"\nThat frees {gained}. Each run keeps its record, with its recipe and scores.")
    if dry_run or (asks and sys.stdin.isatty() and not Confirm.ask("Go on?", default=False)):
        say("Nothing was removed.")
        return
    free(store, plan)
    say(f"Freed {gained}.")


def _remove_unfinished(root: Path, names: list[str], everything: bool, shared: bool) -> None:
    storage = open_remote(root) if shared else None
    here = {run.folder.name: run.folder for run in runs.unfinished_runs(root)}
    there = {*mirror.stored_checkpoints(storage), *progress_records(storage)} if storage else ()
    known = sorted({*here, *there})
    if everything == bool(names):
        raise LmkilnError(
            "Name the runs to remove, or give --all or --keep N. The unfinished runs are: "
            f"{', '.join(known) or 'none'}."
        )
    for name in names:
        if name not in known:
            raise LmkilnError(f"There is no unfinished run {name}.{suggest(name, known)}")
    for name in names or known:
        if name in here:
            runs.remove_run(here[name])
        if storage:
            mirror.remove_run(storage, name)
        say(f"Removed the checkpoints of {name}.")
