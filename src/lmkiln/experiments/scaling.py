"""The ladder of `lmkiln scale`: at each budget, a few sizes around the best one.

Like any sweep it keeps no state, so a finished run is cached and an unfinished one resumes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lmkiln.console import count
from lmkiln.errors import LmkilnError
from lmkiln.experiments.scaling_law import Trained, by_budget
from lmkiln.experiments.sizing import Size, batch_for, ladder, matmul_parameters, usual_tokens
from lmkiln.experiments.sweep import Point
from lmkiln.model.shape import Shape
from lmkiln.recipe.params import Params
from lmkiln.training.config import epoch_tokens
from lmkiln.training.epochs import SAFE_EPOCHS

LEAST_BUDGETS = 3
DEFAULT_SHARES = (32, 16, 8, 4)  # the budgets, as divisors of the recipe's own FLOPs
LEAST_STEPS = 10
WIDENINGS = 2  # further sizes for a budget whose best is the smallest or largest so far

Rung = tuple[float, Size]  # a budget in FLOPs, and a size
Run = Callable[[list[Point]], list[tuple[str, float]]]  # to each run's name and loss


@dataclass(frozen=True)
class Ladder:
    """The runs of one recipe."""

    params: Params  # with `changes` made
    changes: Mapping[str, Any]  # to params.yaml
    shape_of: Callable[[Size], Shape]
    lengths: Mapping[str, float]  # each source's tokens

    def first_rungs(self, budgets: Sequence[float]) -> list[Rung]:
        """Return three sizes for each budget, around the likeliest. Raises if one cannot be run."""
        sizes, rungs = ladder(), []
        for budget in budgets:
            middle = 1
            while middle < len(sizes) - 2 and self._is_too_small(
                budget, *sizes[middle : middle + 2]
            ):
                middle += 1
            rungs += [(budget, size) for size in sizes[middle - 1 : middle + 2]]
        for rung in rungs:
            if problem := self._problem(rung):
                raise LmkilnError(f"A budget of {rung[0]:.2g} FLOPs {problem}")
        return rungs

    def climb(self, budgets: Sequence[float], run: Run) -> list[Trained]:
        trained, rungs = list[Trained](), self.first_rungs(budgets)
        for _ in range(1 + WIDENINGS):
            if not rungs:
                break
            results = run([self._point(rung) for rung in rungs])
            for (budget, size), (name, loss) in zip(rungs, results, strict=True):
                counts = matmul_parameters(self.shape_of(size)), self._length((budget, size))[0]
                trained.append(Trained(budget, size.layers, size.width, *counts, loss, name))
            rungs = [rung for group in by_budget(trained).values() for rung in self._beyond(group)]
        return trained

    def _is_too_small(self, budget: float, size: Size, larger: Size) -> bool:
        """Return whether the budget is nearer to the one that suits the larger size."""
        shapes = (self.shape_of(size), self.shape_of(larger))
        suited = (usual_tokens(matmul_parameters(x)) * x.flops_per_token for x in shapes)
        return budget > math.sqrt(math.prod(suited))

    def _beyond(self, group: list[Trained]) -> list[Rung]:
        """Return the next size outward, if a budget's best lies at an end of those trained."""
        best, sizes = min(group, key=lambda run: run.loss), ladder()
        index = sizes.index(Size(best.width, best.layers))
        index += (best is group[-1]) - (best is group[0])
        if best in group[1:-1] or not 0 <= index < len(sizes):
            return []
        return [] if self._problem(rung := (best.flops, sizes[index])) else [rung]

    def _length(self, rung: Rung) -> tuple[int, int]:
        """Return the tokens and the batch."""
        tokens = rung[0] / self.shape_of(rung[1]).flops_per_token
        batch = self.changes.get("train.batch_tokens") and self.params.train.batch_tokens
        batch = batch or batch_for(tokens, self.params.model.context)
        return round(tokens / batch) * batch, batch

    def _problem(self, rung: Rung) -> str | None:
        (tokens, batch), limit = self._length(rung), self.params.train.max_epochs
        epochs = tokens / epoch_tokens(self.lengths, self.params.model.context)
        if tokens < LEAST_STEPS * batch:
            return f"gives width {rung[1].width} fewer than {LEAST_STEPS} steps. Raise --flops."
        if epochs > (SAFE_EPOCHS if limit == "none" else limit):
            return (
                f"gives width {rung[1].width} {count(tokens)} tokens, which is {epochs:.1f} "
                "epochs. Lower --flops, or use more data."
            )
        return None

    def _point(self, rung: Rung) -> Point:
        (tokens, batch), train, model = self._length(rung), self.params.train, self.params.model
        usual = train.model_copy(update={"lr": "auto", "adam_lr": "auto"}).resolved(model)
        # Rates that `lmkiln size` wrote for one width follow each rung's own. Others are kept.
        rates = {
            f"train.{key}": "auto"
            for key in ("lr", "adam_lr")
            if getattr(train, key) == getattr(usual, key)
        }
        keys = {k: x for k, x in rung[1].keys.items() if getattr(model, k) != x or x != "auto"}
        point = {f"model.{key}": value for key, value in keys.items()} | rates
        point |= {"train.lineage": []} if train.lineage else {}
        return {**point, **self.changes, "train.tokens": tokens, "train.batch_tokens": batch}
