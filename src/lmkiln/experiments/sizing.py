"""Choose a model's size and a run's length, for a time or a depth.

The rules for large models follow nanochat's published ones, and those for small models are fitted
to runs of `benchmarks.sizing`. They only propose values for params.yaml. `Sizer` touches no
device or clock: it is given the function that times a workload.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from lmkiln.console import duration
from lmkiln.errors import LmkilnError
from lmkiln.experiments.run_time import RunTime
from lmkiln.model.config import ModelConfig
from lmkiln.model.shape import Shape
from lmkiln.recipe.params import Params
from lmkiln.training.config import epoch_tokens
from lmkiln.training.epochs import SAFE_EPOCHS
from lmkiln.tuning.search import DoesNotFit
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.workload import Workload, workload_of

HEAD_SIZE = 64  # and the width for each layer
NARROW = (16, 24, 32, 48, 64, 96)  # the widths of two layers, below that rule
MOST_LAYERS = 64
# By the number of parameters. It is constant beyond either end.
TOKENS_PER_PARAMETER = {0.25e6: 3.0, 1e6: 4.5, 110e6: 12.0}
SMALL_BATCH, SMALL_RUN = 2048, 3e6  # the batch that suits runs of up to that many tokens
LARGE_BATCH, LARGE_RUN, LARGE_EXPONENT = 2**19, 1.32e9, 0.383
# The vocabulary and the context are these multiples of the width, as powers of two within limits.
VOCABULARY = {"multiple": 32, "least": 4096, "most": 65_536}
CONTEXT = {"multiple": 2, "least": 256, "most": 2048}
TOKENS_PER_ENTRY = 500  # of the text, for each entry of a vocabulary that is trained on it
LEAST_STEPS = 100  # a shorter run takes a smaller batch

Rule = Callable[[float], float]  # from parameters to the tokens at which that size is the best
Loss = Callable[[float, float], float]  # from parameters and FLOPs to the loss, or NaN if unknown
MOST_TIMINGS = 3
SPARE_SIZE = 4  # with time to spare, a model may be one that would suit that many times the data


@dataclass(frozen=True, order=True)
class Size:
    width: int
    layers: int

    @classmethod
    def of_depth(cls, layers: int) -> Self:
        return cls(HEAD_SIZE * layers, layers)

    @property
    def keys(self) -> dict[str, Any]:
        """The keys of `model` that it sets. Those that follow from the width return to `auto`."""
        heads = -(-self.width // HEAD_SIZE)
        following = dict.fromkeys(("kv_heads", "mlp_width", "head_size"), "auto")
        return {"layers": self.layers, "width": self.width, "heads": heads, **following}

    def of(self, model: ModelConfig) -> ModelConfig:
        return model.model_copy(update=self.keys)


def ladder() -> list[Size]:
    deep = [Size.of_depth(layers) for layers in range(2, MOST_LAYERS + 1)]
    return [Size(width, 2) for width in NARROW] + deep


def matmul_parameters(shape: Shape) -> int:
    """Count the weights that cost arithmetic: the blocks' and the head's."""
    return shape.block_parameters + shape.vocab_size * shape.width


def usual_tokens(parameters: float) -> float:
    """Return the tokens at which a model of that many matmul parameters is the best size."""
    sizes, ratios = (np.log([*x]) for x in (TOKENS_PER_PARAMETER, TOKENS_PER_PARAMETER.values()))
    return parameters * math.exp(np.interp(math.log(parameters), sizes, ratios))


def batch_for(tokens: float, context: int, least: int = 1) -> int:
    """Return the tokens in a step: a power of two of sequences. A GPU needs `least` to be busy."""
    between = np.interp(
        math.log(tokens), np.log([SMALL_RUN, LARGE_RUN]), np.log([SMALL_BATCH, LARGE_BATCH])
    )
    batch = math.exp(between) * max(1, tokens / LARGE_RUN) ** LARGE_EXPONENT
    batch = min(max(batch, least), tokens / LEAST_STEPS)
    return context << max(0, round(math.log2(batch / context)))


def text_keys(size: Size, text_tokens: float) -> dict[str, int]:
    """Return the vocabulary and the context that suit a size, given that much text."""

    def scaled(width: float, multiple: int, least: int, most: int) -> int:
        return min(most, max(least, 1 << round(math.log2(max(1, multiple * width)))))

    filled = text_tokens / TOKENS_PER_ENTRY / VOCABULARY["multiple"]
    return {
        "tokenizer.vocab_size": scaled(min(size.width, filled), **VOCABULARY),
        "model.context": scaled(size.width, **CONTEXT),
    }


@dataclass(frozen=True)
class Choice:
    values: dict[str, Any]  # for params.yaml, by dotted key
    workload: Workload
    trial: Trial
    limits: list[str]  # what has held it back, in words


def _too_short(seconds: float, parts: dict[str, float]) -> LmkilnError:
    listed = ", ".join(f"{name} {duration(n)}" for name, n in parts.items() if n >= 0.5)
    remedy = "Give it more time"
    if parts["preparing data"] > seconds / 2:
        remedy += ", lower data.tokens, or prepare the data first with `lmkiln run describe`"
    return LmkilnError(
        f"{duration(seconds)} is too short. The budget is for the whole of `lmkiln run`, which "
        f"needs over {duration(sum(parts.values()))}: {listed}. {remedy}."
    )


@dataclass
class Sizer:
    params: Params
    present: Workload  # of the recipe as it stands
    lengths: Mapping[str, float]  # each source's tokens
    time: Callable[[Workload], Trial]  # raises DoesNotFit
    run: RunTime
    least_batch: int = 1
    rule: Rule = usual_tokens
    loss: Loss | None = None  # of a fit by FLOPs, which `rule` then is too
    _timed: dict[Size, tuple[Workload, Trial]] = field(default_factory=dict)

    @property
    def most_tokens(self) -> float:
        limit = self.params.train.max_epochs
        epoch = epoch_tokens(self.lengths, self.params.model.context)
        return epoch * (SAFE_EPOCHS if limit == "none" else limit)

    @property
    def _is_fixed(self) -> bool:
        return self.params.model.init != "scratch"

    def for_depth(self, layers: int) -> Choice:
        if self._is_fixed:
            raise LmkilnError(f"model.init is {self.params.model.init}, which fixes the depth.")
        size = Size.of_depth(layers)
        workload = self._workload(size, min(self._wanted(size), self.most_tokens))
        return self._choice(size, workload, self.time(workload), self._wanted(size))

    def likeliest(self, seconds: float, flops: float) -> Size:
        """Return the best size for the time at that many FLOP/s, without timing any."""
        return min(ladder(), key=partial(self._misfit, seconds, flops))

    def for_time(self, seconds: float, flops: float) -> Choice:
        """Time the likeliest size, and choose again at that speed. `flops` is a first guess.

        The seconds are those of the whole run, of which training gets what the rest leaves.
        """
        present = Size(self.present.shape.width, self.present.shape.layers)
        sizes, too_large = [present] if self._is_fixed else ladder(), None
        affordable, misfit = (partial(f, seconds, flops) for f in (self._affordable, self._misfit))
        while True:
            offered = sizes if len(self._timed) < MOST_TIMINGS else list(self._timed)
            size = min(offered, key=misfit)
            if size in self._timed:
                break
            workload = self._workload(size, min(affordable(size), self.most_tokens))
            try:
                self._timed[size] = workload, self.time(workload)
            except DoesNotFit:
                too_large, sizes = size, [other for other in sizes if other < size]
                if not sizes:
                    raise
        size = self._larger_if_better(size, sizes, affordable)
        workload, trial = self._timed[size]
        if (steps := int(min(affordable(size), self.most_tokens) // workload.batch_tokens)) < 1:
            shortest = workload.model_copy(update={"steps": 1})
            raise _too_short(seconds, self.run.parts(shortest, trial))
        workload = workload.model_copy(update={"steps": steps})
        choice = self._choice(size, workload, trial, affordable(size))
        if too_large and misfit(too_large) < misfit(size):
            choice.limits.append("A larger model would be better, and does not fit in memory.")
        return choice

    def _affordable(self, seconds: float, flops: float, size: Size) -> float:
        """Return the tokens that fit in the time, at the nearest timed size's FLOP/s."""
        if size in self._timed:
            return self._tokens_within(seconds, *self._timed[size])
        cost = self._shape(size).flops_per_token
        if not self._timed:
            if (left := seconds - sum(self.run.fixed_parts.values())) <= 0:
                raise _too_short(seconds, self.run.fixed_parts)
            return left * flops / cost
        near = min(self._timed, key=lambda other: abs(math.log(other.width / size.width)))
        return self._affordable(seconds, flops, near) * self._shape(near).flops_per_token / cost

    def _misfit(self, seconds: float, flops: float, size: Size) -> float:
        """Return the log of the ratio between the tokens that a size gets and needs."""
        tokens = self._affordable(seconds, flops, size)
        if tokens > self.most_tokens:  # then the spare time goes to a larger model
            tokens = min(tokens, SPARE_SIZE * self.most_tokens)
        return abs(math.log(tokens / self._wanted(size)))

    def _larger_if_better(
        self, size: Size, sizes: list[Size], affordable: Callable[[Size], float]
    ) -> Size:
        """Go up from the best size for the FLOPs, while a wider model's higher FLOP/s repay it."""

        def loss(size: Size) -> float:
            shape, tokens = self._shape(size), min(affordable(size), self.most_tokens)
            flops = tokens * shape.flops_per_token
            return self.loss(matmul_parameters(shape), flops) if self.loss else math.nan

        for larger in [other for other in sizes if other > size][:MOST_TIMINGS]:
            if math.isnan(loss(size)) or affordable(size) > self.most_tokens:
                break
            if larger not in self._timed:
                workload = self._workload(larger, affordable(larger))
                try:
                    self._timed[larger] = workload, self.time(workload)
                except DoesNotFit:
                    break
            if not loss(larger) < loss(size):
                break
            size = larger
        return size

    def _tokens_within(self, seconds: float, workload: Workload, trial: Trial) -> float:
        def total(steps: int) -> float:
            return self.run.seconds(workload.model_copy(update={"steps": steps}), trial)

        steps = bisect_right(range(1, 2**40), seconds, key=total)
        return max(1, steps * workload.batch_tokens)

    def _wanted(self, size: Size) -> float:
        return self.rule(matmul_parameters(self._shape(size)))

    def _shape(self, size: Size) -> Shape:
        if self._is_fixed:
            return self.present.shape
        return size.of(self.params.model).shape(self.present.shape.vocab_size)

    def _workload(self, size: Size, tokens: float) -> Workload:
        model, present = self.params.model, self.present
        if self._is_fixed:  # fine-tuning's rates go with the batch that it has
            return present.model_copy(update={"steps": max(1, int(tokens // present.batch_tokens))})
        processes = (
            1 if self.params.hardware.processes == "auto" else self.params.hardware.processes
        )
        batch = max(batch_for(tokens, model.context, self.least_batch), processes * model.context)
        length = {"tokens": max(batch, int(tokens)), "batch_tokens": batch}
        train = self.params.train.model_copy(update=length)
        plugins = {plugin.entry: plugin for plugin in present.plugins}
        return workload_of(size.of(model), train, present.shape.vocab_size, None, plugins)

    def _choice(self, size: Size, workload: Workload, trial: Trial, wanted: float) -> Choice:
        train: dict[str, Any] = {"tokens": workload.tokens, "batch_tokens": workload.batch_tokens}
        values = {} if self._is_fixed else {f"model.{key}": x for key, x in size.keys.items()}
        if not self._is_fixed:
            automatic = self.params.train.model_copy(
                update=train | {"lr": "auto", "adam_lr": "auto"}
            )
            rates = automatic.resolved(size.of(self.params.model))
            train |= {"lr": rates.lr, "adam_lr": rates.adam_lr}
        train |= {"epochs": "none", "lineage": []}
        limits = []
        if wanted > self.most_tokens:
            is_cut = any(x.tokens == self.lengths[n] for n, x in self.params.data.sources.items())
            more = "Raise data.tokens" if is_cut else "Add text"
            limits.append(
                f"The data limits the run. {more}, or else raise train.max_epochs and set "
                "model.dropout=0.1."
            )
        return Choice(values | {f"train.{k}": x for k, x in train.items()}, workload, trial, limits)
