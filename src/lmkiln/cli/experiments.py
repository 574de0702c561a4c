"""`lmkiln schedule`, `sweep`, `runs` and `compare`."""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from datetime import datetime
from functools import partial
from pathlib import Path

from lmkiln.console import duration, printable, say, table, warn
from lmkiln.errors import LmkilnError
from lmkiln.evaluation.config import HEADLINES
from lmkiln.experiments import journal
from lmkiln.experiments.conclusion import Comparison, cell, compare_runs
from lmkiln.experiments.differences import differences
from lmkiln.experiments.sweep import Outcome, Point, describe, grid, run_here, run_points
from lmkiln.files import require_replaceable, to_json
from lmkiln.runner.workspaces import find_workspace, ready_workspace
from lmkiln.training.verdict import combined_verdict, is_sound
from lmkiln.workspace import paths


def schedule(cron: str | None, timezone: str, port: int, pool: str | None) -> None:
    from lmkiln.scheduling.server import connect

    root = ready_workspace()
    server = connect(root, port, shared=pool is not None)  # before anything imports Prefect
    from lmkiln.scheduling.worker import serve

    serve(root, server, pool, cron, timezone)


def run_sweep(
    root: Path,
    points: list[Point],
    pool: str | None,
    note: str | None,
    target: str | None = None,
    verbose: bool = False,
) -> list[Outcome]:
    """Run the points as far as `target`, here or on a pool's machines."""
    if not pool:
        return run_points(
            points, partial(run_here, root, note=note, target=target, verbose=verbose)
        )
    from lmkiln.scheduling.server import connect

    connect(root, 0, shared=True)
    from lmkiln.scheduling.pool import run_on_pool

    return run_on_pool(root, pool, points, note, target)


def sweep(assignments: list[str], pool: str | None, note: str | None, verbose: bool = False) -> int:
    """Run every point of the grid. Exits with 1 if any failed."""
    root, points = ready_workspace(), grid(assignments)
    outcomes = run_sweep(root, points, pool, note, verbose=verbose)
    say()
    table([("point", "run"), *zip(map(describe, points), map(str, outcomes), strict=True)])
    if names := [outcome.name for outcome in outcomes if outcome.name]:
        say()
        try:
            compare(names, None)
        except LmkilnError as error:  # the runs themselves are safe
            warn(f"They are not compared. {error}")
    return int(any(outcome.problem for outcome in outcomes))


def runs(as_json: bool, get: str | None, out: Path | None) -> None:
    root = find_workspace()
    if out and not get:
        raise LmkilnError("--out goes with --get.")
    if get:
        journal.fetch_model(root, get, out or Path("models", get))
        return
    with redirect_stdout(sys.stderr):
        found = journal.list_runs(root)
    if as_json:
        say(to_json([asdict(run) for run in found]).rstrip())
    elif not found:
        say("No run has finished here yet.")
    else:
        _show(compare_runs(root, found))


def compare(names: list[str], out: Path | None, as_json: bool = False) -> None:
    root = find_workspace()
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        comparison = compare_runs(root, journal.list_runs(root), names)
    page = out or (None if as_json else root / paths.COMPARISON)
    if page:
        require_replaceable(page, "<title>lmkiln")
        comparison.write_page(page)
    if as_json:
        say(to_json(comparison.as_json()).rstrip())
    elif page:
        _show(comparison)
        say(f"\nTheir curves and samples, side by side: {os.path.relpath(page)}")


def _show(comparison: Comparison) -> None:
    """Print a row for each run, then one for each group of seeds, then what follows from them."""
    values = differences(found := comparison.runs)
    losses = {"loss": "val_loss", "bpb": "val_bpb"}
    for stage, metric in HEADLINES.items():
        if any(f"{stage}_{metric}" in run.metrics for run in found):
            losses[f"{stage} {metric}"] = f"{stage}_{metric}"
    rows = [
        ["run", *map(cell, values[0]), *losses, "tokens/s", "time", "hardware", "finished", "note"]
    ]
    for run, own in zip(found, values, strict=True):
        metrics = run.metrics
        cells = [
            run.name,
            *map(cell, own.values()),
            *(f"{metrics[key]:.4f}" if key in metrics else "-" for key in losses.values()),
            f"{metrics['tokens_per_second']:,}",
            duration(metrics["seconds"]),
            metrics["hardware"],
            f"{datetime.fromisoformat(run.finished).astimezone():%Y-%m-%d %H:%M}",
            run.note,
        ]
        rows.append([" ".join(printable(text).split()) for text in cells])
    table(rows)
    if faulty := [run for run in found if not all(map(is_sound, run.verdicts.values()))]:
        say(
            "\n"
            + "\n".join(
                printable(f"{run.name}: {combined_verdict(run.verdicts)}") for run in faulty
            )
        )
    for caption, groups in comparison.tables:
        say(f"\n{caption}")
        table(groups)
    for text, command in comparison.findings:
        say(f"\n{text}" + f"\n  {command}" * bool(command))
