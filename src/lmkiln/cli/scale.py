"""`lmkiln scale`."""

from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from lmkiln.cli.experiments import run_sweep
from lmkiln.config import parse_count
from lmkiln.console import say
from lmkiln.errors import LmkilnError
from lmkiln.experiments import forecast, journal
from lmkiln.experiments.data_size import source_tokens
from lmkiln.experiments.experiment import workspace_for
from lmkiln.experiments.scaling import DEFAULT_SHARES, LEAST_BUDGETS, Ladder
from lmkiln.experiments.scaling_law import fit, store_fit
from lmkiln.experiments.scaling_page import summarise, write_page
from lmkiln.experiments.sizing import Size
from lmkiln.experiments.sweep import Point, describe
from lmkiln.files import require_replaceable
from lmkiln.model.shape import Shape
from lmkiln.recipe.params_file import load_params, parse_assignments
from lmkiln.runner.workspaces import ready_workspace
from lmkiln.tuning.workload import workload_of
from lmkiln.workspace import paths
from lmkiln.workspace.graph import maker_of, read_graph

DECIDED = {"model.layers", "model.width", "train.tokens", "train.epochs", "train.lineage"}


def scale(
    flops: str | None, predict: str | None, against: list[str], pool: str | None, out: Path | None
) -> None:
    """Run the ladder for the recipe and for any variant of it, and write the fit and its page."""
    root, changes = ready_workspace(), parse_assignments(against)
    if taken := sorted(changes.keys() & DECIDED):
        raise LmkilnError(f"--against cannot set {', '.join(taken)}: the ladder decides that.")
    require_replaceable(out := out or root / paths.SCALING.with_suffix(".html"), "<title>lmkiln")
    require_replaceable(root / paths.SCALING, '"subject": ')
    ladders = {str(paths.PARAMS): _ladder(root, {})}
    ladders |= {" ".join(against): _ladder(root, changes)} if changes else {}
    own = ladders[str(paths.PARAMS)]
    budgets = _budgets(flops, own, root)
    target = _flops("--predict", predict) if predict else 4 * budgets[-1]
    first = [rung for ladder in ladders.values() for rung in ladder.first_rungs(budgets)]
    say(
        f"Budgets of {', '.join(f'{x:.2g}' for x in budgets)} FLOPs: {len(first)} runs and "
        f"{sum(budget for budget, _ in first):.2g} FLOPs, or more if a best size lies at an end."
    )

    bytes_per_token: list[float] = []
    run = partial(_losses, root, pool, bytes_per_token)
    fits = {name: fit(ladder.climb(budgets, run)) for name, ladder in ladders.items()}
    store_fit(fits[str(paths.PARAMS)], own.params, root)
    write_page(fits, target, out)
    say("\n" + "\n".join(summarise(fits, target)))
    if len(set(bytes_per_token)) > 1:
        say("The tokenizers differ, so every loss is for a token of the first recipe's length.")
    say(f"\nThe curves are in {out}. `lmkiln size` now uses the fit in {paths.SCALING}.")


def _flops(flag: str, text: str) -> float:
    try:
        return float(parse_count(text))
    except ValueError:
        raise LmkilnError(f"{flag} has {text!r}, and should be FLOPs, as 2e15.") from None


def _budgets(flops: str | None, ladder: Ladder, root: Path) -> list[float]:
    if flops is None:
        params = ladder.params
        run = params.train.resolved(params.model).fitted(ladder.lengths, params.model.context)
        whole = run.tokens * forecast.planned_workload(params, root).shape.flops_per_token
        return [float(f"{whole / share:.3g}") for share in DEFAULT_SHARES]
    if len(budgets := sorted({_flops("--flops", x) for x in flops.split(",")})) < LEAST_BUDGETS:
        raise LmkilnError(f"--flops needs {LEAST_BUDGETS} budgets or more, as 1e15,2e15,4e15.")
    return budgets


def _ladder(root: Path, changes: Mapping[str, Any]) -> Ladder:
    with workspace_for(root, None, changes, computes=False) as workspace:
        params = load_params(workspace)
    if params.model.init != "scratch":
        raise LmkilnError(f"model.init is {params.model.init}, whose size cannot be varied.")
    present = forecast.planned_workload(params, root)
    vocab_size, plugins = present.shape.vocab_size, {x.entry: x for x in present.plugins}

    @cache
    def shape_of(size: Size) -> Shape:
        changed = {key: value for key, value in params.model if f"model.{key}" in changes}
        model = size.of(params.model).model_copy(update=changed)
        return workload_of(model, params.train, vocab_size, None, plugins).shape

    return Ladder(params, changes, shape_of, source_tokens(params, vocab_size, root))


def _losses(
    root: Path, pool: str | None, bytes_per_token: list[float], points: list[Point]
) -> list[tuple[str, float]]:
    """Run the points. Each loss is for a token as long as the very first run's, so all compare."""
    target = maker_of(read_graph(root), paths.EVAL_METRICS)
    outcomes = run_sweep(root, points, pool, "scale", target)
    metrics = {run.name: run.metrics for run in journal.list_runs(root)}
    results = []
    for point, outcome in zip(points, outcomes, strict=True):
        if (name := outcome.name) not in metrics or not name:
            raise LmkilnError(
                f"The run with {describe(point)} has no result ({outcome}). The finished ones are "
                "kept, and the same command goes on."
            )
        bytes_per_token.append(metrics[name]["val_bytes"] / metrics[name]["val_tokens"])
        results.append((name, metrics[name]["val_loss"] * bytes_per_token[0] / bytes_per_token[-1]))
    return results
