"""A grid of runs. It keeps no state: a finished point is cached, and an unfinished one resumes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from lmkiln.console import say, warn
from lmkiln.errors import EXIT_STOPPED, LmkilnError, StageFailed
from lmkiln.experiments.experiment import Experiment, workspace_for
from lmkiln.recipe.params import validate_value
from lmkiln.recipe.params_file import parse_lists
from lmkiln.runner.display import choose_display

POINT_LIMIT = 10_000

Point = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    name: str | None = None  # in the journal
    problem: str | None = None

    def __str__(self) -> str:
        return f"failed: {self.problem}" if self.problem else self.name or "done"


def grid(assignments: Sequence[str]) -> list[Point]:
    """Expand KEY=A,B assignments into every combination.

    A value that is wrong in itself is refused here. A wrong combination fails its own point.
    """
    axes = parse_lists(assignments)
    for key, values in axes.items():
        for value in values:
            validate_value(key, value)
    if (size := prod(map(len, axes.values()))) > POINT_LIMIT:
        raise LmkilnError(f"That grid has {size:,} points. A sweep takes {POINT_LIMIT:,}.")
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def describe(point: Point) -> str:
    return " ".join(f"{key}={value}" for key, value in point.items())


def run_here(
    root: Path,
    point: Point,
    note: str | None,
    *,
    may_run: bool = True,
    target: str | None = None,
    verbose: bool = False,
) -> str | None:
    with workspace_for(root, None, point, computes=may_run) as workspace:
        display = choose_display(workspace, verbose=verbose)
        return Experiment(workspace, target, may_run=may_run, display=display).complete(note)


def run_points(points: Sequence[Point], run: Callable[[Point], str | None]) -> list[Outcome]:
    outcomes = []
    for number, point in enumerate(points, start=1):
        say(f"\nPoint {number} of {len(points)}: {describe(point)}")
        try:
            outcomes.append(Outcome(run(point)))
        except StageFailed as failed:
            if failed.args[0] == EXIT_STOPPED:
                raise
            outcomes.append(Outcome(problem=" ".join(failed.cause.split())))
        except LmkilnError as error:
            warn(str(error))
            outcomes.append(Outcome(problem=" ".join(str(error).split())))
    return outcomes
