"""Half precision and compiled code are used only where they agree with plain fp32."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.execution import execution_of
from lmkiln.hardware.plan import Plan
from lmkiln.model.build import Model
from lmkiln.model.transformer import PLAIN, Execution

# In nats. A mean of n losses may differ from fp32's by BIAS + NOISE / sqrt(n).
BIAS, NOISE = 0.003, 0.1


@dataclass
class Score:
    """How likely the model finds one continuation, or the part of it that one rank has scored."""

    log_probabilities: list[float] = field(default_factory=list)  # of each token, in no order
    greedy: bool = True  # whether each was the likeliest

    @property
    def total(self) -> float:
        return sum(self.log_probabilities)


Scores = list[list[Score]]  # for each request, for each of its continuations


class Part(Protocol):
    """The validation text, or one task. It must pickle."""

    @property
    def name(self) -> str: ...

    @property
    def tokens(self) -> int:
        """About how many tokens pass through the model."""

    @property
    def compiles(self) -> bool:
        """Whether its batches all have one shape, so that compiled code can serve them."""

    def first_losses(self, model: Model, execution: Execution) -> tuple[list[float], int]:
        """Return the losses of a first batch, and the number of tokens that each is the mean of."""

    def score(
        self, model: Model, execution: Execution, rank: Rank, advance: Callable[[float], None]
    ) -> Scores:
        """Score the rank's share. `advance` is told the fraction of that share that is done."""


def merge(shares: Iterable[Scores]) -> Scores:
    """Join the ranks' scores of one part."""
    return [
        [
            Score([x for s in pieces for x in s.log_probabilities], all(s.greedy for s in pieces))
            for pieces in zip(*request, strict=True)
        ]
        for request in zip(*shares, strict=True)
    ]


def checked_scores(
    part: Part,
    model: Model,
    plan: Plan,
    rank: Rank,
    advance: Callable[[float], None],
    warn: Callable[[str], None],
) -> Scores:
    """Score the rank's share in the fastest way that agrees with fp32, and warn of any other."""
    for candidate in _fast_plans(plan.but(compile=plan.compile and part.compiles)):
        execution = execution_of(candidate, model.shape.context, rank.device)
        execution = replace(execution, attention=PLAIN.attention)  # PyTorch picks the kernel
        if not (fault := _first_batch_fault(part, model, execution)):
            scores = part.score(model, execution, rank, advance)
            if all(math.isfinite(score.total) for request in scores for score in request):
                return scores
            fault = "a loss is not finite"
        way = f"{'compiled ' * candidate.compile}{candidate.precision}"
        warn(f"{part.name} is not scored in {way}: {fault}.")
    return part.score(model, PLAIN, rank, advance)


def _fast_plans(plan: Plan) -> list[Plan]:
    """List the plan and its uncompiled form, leaving out any that is plain fp32."""
    plans = [plan, plan.but(compile=False)] if plan.compile else [plan]
    return [each for each in plans if each.compile or each.precision != "fp32"]


def _first_batch_fault(part: Part, model: Model, execution: Execution) -> str | None:
    try:
        found, tokens = part.first_losses(model, execution)
    except Exception as error:  # the compiler's errors have no base class in common
        return f"it fails with {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if not all(map(math.isfinite, found)):
        return "a loss is not finite"
    wanted, _ = part.first_losses(model, PLAIN)
    distance = math.dist(found, wanted) / math.sqrt(len(wanted))  # the root mean square
    allowed = BIAS + NOISE / math.sqrt(tokens)
    if distance <= allowed:
        return None
    return f"its first losses are {distance:.2g} from fp32's, and {allowed:.2g} is allowed"
