"""Fit loss and the best size against compute, and keep that fit for `lmkiln size`.

At each budget, a parabola through the losses by log size gives the best size and its loss. Those
points are the frontier. Error bars come from refitting with noise added to every run.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmkiln.console import say, warn
from lmkiln.experiments.sizing import Loss, Rule, usual_tokens
from lmkiln.files import read_versioned, write_versioned
from lmkiln.migrations.results import released_subject
from lmkiln.recipe.params import Params
from lmkiln.recipe.params_file import recipe_values
from lmkiln.workspace import paths

VERSION = 2
SEED_NOISE = 0.01  # nats between runs that differ only in their seed; the least that is assumed
DRAWS, INTERVAL = 400, (5, 95)  # of the bootstrap, and the percentiles that are shown
FLOOR_GAIN = 4  # how much better a fit with an irreducible loss must be, in variances of the noise
TRUSTED_REACH = 16  # times the largest budget; `lmkiln size` takes its usual slope from there on
SIZE_EXPONENTS = (0.25, 0.75)  # a fit outside these says more of noise than of the best size

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Trained:
    """One run of the ladder."""

    flops: float  # its budget
    layers: int
    width: int
    parameters: int  # in matmuls
    tokens: int
    loss: float
    name: str = ""  # in the journal


@dataclass(frozen=True)
class Optimum:
    flops: float
    parameters: float
    tokens: float
    loss: float
    is_inside: bool = True  # whether it lies between sizes that were trained


@dataclass(frozen=True)
class Law:
    """loss = floor + scale * flops ** -exponent. The best size and tokens are power laws too."""

    floor: float
    scale: float
    exponent: float
    size_line: tuple[float, float]  # slope and intercept of log parameters by log FLOPs
    token_line: tuple[float, float]

    def at(self, flops: float) -> Optimum:
        parameters, tokens = (
            math.exp(slope * math.log(flops) + start)
            for slope, start in (self.size_line, self.token_line)
        )
        return Optimum(flops, parameters, tokens, self.floor + self.scale * flops**-self.exponent)


@dataclass(frozen=True)
class Fit:
    runs: list[Trained]
    frontier: list[Optimum]
    law: Law
    draws: list[Law]

    def bounds(self, flops: float, field: str = "loss") -> tuple[float, float]:
        """Return the 90% interval of the law's loss, parameters or tokens at a budget."""
        low, high = np.percentile([getattr(x.at(flops), field) for x in self.draws], INTERVAL)
        return float(low), float(high)

    def gap_to(self, other: "Fit", flops: float) -> tuple[float, float, float]:
        """Return how much higher the other's loss is, and the 90% interval of that."""
        pairs = zip(self.draws, reversed(other.draws), strict=True)  # so their noise is unrelated
        low, high = np.percentile([b.at(flops).loss - a.at(flops).loss for a, b in pairs], INTERVAL)
        return other.law.at(flops).loss - self.law.at(flops).loss, float(low), float(high)


def parabola(runs: Sequence[Trained]) -> np.polynomial.Polynomial:
    """Fit one budget's losses by the log of the parameters."""
    sizes = np.log([run.parameters for run in runs])
    return np.polynomial.Polynomial.fit(sizes, [run.loss for run in runs], min(2, len(runs) - 1))


def by_budget(runs: Sequence[Trained]) -> dict[float, list[Trained]]:
    ordered = sorted(runs, key=lambda run: (run.flops, run.parameters))
    return {run.flops: [x for x in ordered if x.flops == run.flops] for run in ordered}


def optimum(runs: Sequence[Trained]) -> Optimum:
    """Return the lowest point of one budget's parabola, within the sizes that were trained."""
    sizes = np.log([run.parameters for run in runs])
    grid = np.linspace(sizes[0], sizes[-1], 201)
    best = int(np.argmin(losses := parabola(runs)(grid)))
    tokens = math.exp(np.interp(grid[best], sizes, np.log([run.tokens for run in runs])))
    return Optimum(runs[0].flops, math.exp(grid[best]), tokens, float(losses[best]), 0 < best < 200)


def fit(runs: Sequence[Trained]) -> Fit:
    """Fit the runs of at least three budgets."""
    frontier = [optimum(group) for group in by_budget(runs).values()]
    law = _law(frontier)
    misses = [law.at(point.flops).loss - point.loss for point in frontier]
    freedom = max(1, len(frontier) - (3 if law.floor else 2))
    noise = max(SEED_NOISE, math.sqrt(sum(miss**2 for miss in misses) / freedom))
    generator, draws = np.random.default_rng(0), []
    for _ in range(DRAWS):
        noisy = [replace(run, loss=run.loss + generator.normal(0, noise)) for run in runs]
        draws.append(_law([optimum(group) for group in by_budget(noisy).values()]))
    return Fit(list(runs), frontier, law, draws)


def _law(frontier: Sequence[Optimum]) -> Law:
    flops, losses = np.log([x.flops for x in frontier]), np.array([x.loss for x in frontier])

    def line(values: Array) -> tuple[float, float]:
        slope, start = np.polyfit(flops, np.log(values), 1)
        return float(slope), float(start)

    # Every floor at once: each column is the straight line through log(loss - floor).
    floors = np.linspace(0, 0.95 * losses.min(), 40)
    slopes, starts = np.polyfit(flops, np.log(losses[:, None] - floors), 1)
    errors = np.square(floors + np.exp(flops[:, None] * slopes + starts) - losses[:, None]).sum(0)
    best = int(np.argmin(errors))
    if len(frontier) < 4 or errors[0] - errors[best] < FLOOR_GAIN * SEED_NOISE**2:
        best = 0
    lines = (
        line(np.array([getattr(x, key) for x in frontier])) for key in ("parameters", "tokens")
    )
    return Law(float(floors[best]), math.exp(starts[best]), -float(slopes[best]), *lines)


def _subject(params: Params) -> dict[str, Any]:
    """Return what a fit holds for: the text, the tokenizer, the architecture and the optimizer."""
    values = recipe_values(params.model_copy(update={"tokenizer": params.tokenizer.resolved()}))
    keys = ("data.", "tokenizer.", "model.arch", "model.context", "train.optimizer")
    lengths = ("data.tokens", "data.val_tokens")
    return {key: x for key, x in values.items() if key.startswith(keys) and key not in lengths}


def store_fit(found: Fit, params: Params, root: Path) -> None:
    runs = [asdict(run) for run in found.runs]
    content = {"subject": _subject(params), "law": asdict(found.law), "runs": runs}
    write_versioned(root / paths.SCALING, VERSION, content)


def stored_fit(params: Params, root: Path) -> tuple[Rule, Loss] | None:
    """Return the tokens that suit each size, and the loss of any, if a stored fit applies."""
    if not (root / paths.SCALING).exists():
        return None
    stored = read_versioned(root / paths.SCALING, VERSION)
    law, budgets = Law(**stored["law"]), [run["flops"] for run in stored["runs"]]
    (slope, start), unused = law.size_line, f"The fit in {paths.SCALING} is not used"
    subject = stored["subject"]  # a key that is newer than the fit does not count against it
    is_same = isinstance(subject, dict) and subject.items() <= _subject(params).items()
    if not is_same and subject != released_subject(params):
        warn(f"{unused}: it is of other data, or another tokenizer, architecture or optimizer.")
        return None
    if not SIZE_EXPONENTS[0] <= slope <= SIZE_EXPONENTS[1]:
        warn(f"{unused}: its best size grows as compute^{slope:.2f}. Fit larger budgets.")
        return None
    say(f"Using the fit in {paths.SCALING}.")
    least, most = (law.at(x).parameters for x in (min(budgets), TRUSTED_REACH * max(budgets)))

    def tokens(parameters: float) -> float:
        near = min(max(parameters, least), most)
        fitted = law.at(math.exp((math.log(near) - start) / slope)).tokens
        return fitted * usual_tokens(parameters) / usual_tokens(near)

    groups = by_budget([Trained(**run) for run in stored["runs"]]).values()
    curvature = max(0.0, statistics.fmean(parabola(runs).deriv(2)(0) / 2 for runs in groups))

    def loss(parameters: float, flops: float) -> float:
        if not min(budgets) <= flops <= TRUSTED_REACH * max(budgets):
            return math.nan
        best = law.at(flops)
        return best.loss + curvature * math.log(parameters / best.parameters) ** 2

    return tokens, loss
