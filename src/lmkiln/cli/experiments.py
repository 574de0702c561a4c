"""`lmkiln schedule`, `sweep` and `runs`."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lmkiln.console import duration, printable, say, table
from lmkiln.data.config import WEIGHT_KEYS
from lmkiln.errors import LmkilnError
from lmkiln.experiments import journal
from lmkiln.experiments.sweep import Outcome, Point, describe, grid, run_here, run_points
from lmkiln.files import digest, to_json
from lmkiln.pipeline.setup import find_workspace, ready_workspace
from lmkiln.scheduling.server import connect


def schedule(cron: str | None, timezone: str, port: int, pool: str | None) -> None:
    root = ready_workspace()
    server = connect(root, port, shared=pool is not None)  # before anything imports Prefect
    from lmkiln.scheduling.serve import serve

    serve(root, server, pool, cron, timezone)


def run_sweep(
    root: Path, points: list[Point], pool: str | None, note: str | None, target: str | None = None
) -> list[Outcome]:
    """Run the points as far as `target`, here or on a pool's machines."""
    if not pool:
        return run_points(points, lambda point: run_here(root, point, note, target=target))
    connect(root, 0, shared=True)
    from lmkiln.scheduling.pool import run_on_pool

    return run_on_pool(root, pool, points, note, target)


def sweep(assignments: list[str], pool: str | None, note: str | None) -> int:
    """Run every point of the grid. Exits with 1 if any failed."""
    root, points = ready_workspace(), grid(assignments)
    outcomes = run_sweep(root, points, pool, note)
    say()
    table([("point", "run"), *zip(map(describe, points), map(str, outcomes), strict=True)])
    say("\n`lmkiln runs` compares them.")
    return int(any(outcome.problem for outcome in outcomes))


def runs(as_json: bool, get: str | None, out: Path | None) -> None:
    root = find_workspace()
    if out and not get:
        raise LmkilnError("--out goes with --get.")
    if get:
        journal.fetch_model(root, get, out := out or Path("models", get))
        say(f"The model of {get} is in {out}.")
        return
    with redirect_stdout(sys.stderr):
        found = journal.list_runs(root)
    if as_json:
        say(to_json([asdict(run) for run in found]).rstrip())
    elif not found:
        say("No run has finished here yet.")
    else:
        _compare(found)


def _by_source(params: dict[str, Any]) -> dict[str, Any]:
    """Give each key of a mixture's sources a name of its own, as `lmkiln set` takes it."""
    mix = params.get("data.mix", [])
    own = {f"data.mix.{x['name']}.{key}": x[key] for x in mix for key in ("source", *WEIGHT_KEYS)}
    rest = [{key: x[key] for key in x.keys() - set(WEIGHT_KEYS)} for x in mix]
    return params | {"data.mix": digest(rest)[:6] if mix else "-"} | own


def _compare(found: list[journal.Run]) -> None:
    """Print a row for each run, with the keys in which they differ, and name the best."""
    values = [_by_source(run.params) | {"code": run.metrics.get("code", "-")} for run in found]
    keys = dict.fromkeys(key for own in values for key in own)
    differing = [key for key in keys if any(own.get(key) != values[0].get(key) for own in values)]
    losses = {"loss": "val_loss", "bpb": "val_bpb"}
    if any("chat_loss" in run.metrics for run in found):
        losses["chat loss"] = "chat_loss"
    rows = [["run", *differing, *losses, "tokens/s", "time", "hardware", "finished", "note"]]
    for run, own in zip(found, values, strict=True):
        metrics = run.metrics
        cells = [
            run.name,
            *(str(own.get(key, "-"))[:40] for key in differing),
            *(f"{metrics[key]:.4f}" if key in metrics else "-" for key in losses.values()),
            f"{metrics['tokens_per_second']:,}",
            duration(metrics["seconds"]),
            metrics["hardware"],
            run.finished[:16].replace("T", " "),
            run.note,
        ]
        rows.append([" ".join(printable(cell).split()) for cell in cells])
    table(rows)
    if len(scored := [run for run in found if "val_bpb" in run.metrics]) > 1:
        best = min(scored, key=lambda run: run.metrics["val_bpb"])
        same_text = len({run.metrics["val_bytes"] for run in scored}) == 1
        caveat = "" if same_text else " The runs were not all validated on the same text."
        say(f"\nThe fewest bits per byte: {best.name}.{caveat}")
