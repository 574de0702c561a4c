"""From trials to a plan: guess, find a plan that works, then improve it one part at a time.

Nothing here touches a device or a clock. It is given the functions that run trials.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from lmkiln.console import duration, size
from lmkiln.errors import LmkilnError
from lmkiln.hardware.kernels import KERNELS, kernel_of, unsuited
from lmkiln.hardware.plan import Plan, Precision
from lmkiln.tuning.kernels import Case, KernelTrial
from lmkiln.tuning.layouts import (
    ASSUMED_FLOPS,
    USUAL_SHARE,
    fitted,
    micro_batches_for,
    predict_layouts,
)
from lmkiln.tuning.options import Options
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.workload import Workload

NOISE = 1.03  # a change must win by this much
BUDGET_SHARE, BUDGET_SECONDS = 0.1, 600.0  # of the run, and at most
BEST_SHARE = 0.8  # of the measured matmul ceiling: what no step exceeds
LAYOUTS, LAYOUT_DOUBT = 3, 1.5  # the most that are tried, and how far off a prediction may be
KERNEL_SECONDS = 20.0  # that timing the rival kernels is expected to take


class Investment(NamedTuple):
    """Time spent on building a faster step."""

    seconds: float  # that it takes, from a cold cache
    saving: float  # the share of the run that it saves

    def is_repaid(self, run_seconds: float) -> bool:
        return self.saving * run_seconds >= self.seconds


# A GPU's is as measured on an H100, at 124M.
COMPILING = {"cpu": Investment(45, 0.2), "mps": Investment(60, 0.15), "cuda": Investment(30, 0.28)}
# These savings are modelled, and their costs assumed. Beside Triton's blocks, only what surrounds
# them is compiled.
TRITON_BLOCKS = Investment(10, 0.3)
COMPILING_TABLES, COMPILING_SKIPS = Investment(10, 0.005), Investment(15, 0.08)

# The penalty for each step down a list of options. In a tie, the last option here changes first.
FALLBACK_COST = {"precision": 3, "attention": 1, "loss": 1, "block": 1, "matmul": 1, "graphs": 1}


def compiling(workload: Workload, plan: Plan) -> Investment:
    if plan.block == "torch":
        return COMPILING[plan.device]
    return COMPILING_SKIPS if workload.shape.tables.skips is not None else COMPILING_TABLES


def ceiling(workload: Workload, options: Options, precision: Precision, gpus: int) -> float:
    """Return the tokens a second that those GPUs' matmuls allow; 0 if they were not measured."""
    flops = options.matmul_flops.get("bf16" if precision == "fp8" else precision, 0)
    return gpus * flops / workload.shape.flops_per_token


def expected_seconds(workload: Workload, options: Options) -> float:
    """Predict the run's time on a plain plan, from the speed of the matmuls."""
    speed = ceiling(workload, options, options.precision[0], gpus := options.processes[0])
    speed = speed or gpus * ASSUMED_FLOPS / workload.shape.flops_per_token
    return workload.tokens / (USUAL_SHARE * speed)


def first_guesses(
    workload: Workload, options: Options, seconds: float | None = None
) -> Iterator[Plan]:
    """Yield every combination of kernels, fitted to the memory, the likeliest winner first.

    On a GPU the first is compiled, if a run of that many `seconds` repays it. A CPU first has
    precisions and process counts to compare, which is quicker uncompiled.
    """
    base, seconds = options.base, seconds or expected_seconds(workload, options)
    axes = {name: list(getattr(options, name)) for name in FALLBACK_COST}
    if not TRITON_BLOCKS.is_repaid(seconds):
        axes["block"].sort(key=lambda name: name != "torch")
    costs: dict[Plan, int] = {}
    for values in product(*axes.values()):
        plan = base.but(processes=options.processes[0], **dict(zip(axes, values, strict=True)))
        cost = sum(FALLBACK_COST[name] * axes[name].index(getattr(plan, name)) for name in axes)
        is_repaid = base.device != "cpu" and compiling(workload, plan).is_repaid(seconds)
        ways = sorted(options.compile, reverse=True) if is_repaid else options.compile[:1]
        costs |= {plan.but(compile=way): cost + place for place, way in enumerate(ways)}
    for plan in sorted(filter(options.allows, costs), key=costs.__getitem__):
        yield fitted(plan, workload, options)


class DoesNotFit(LmkilnError):
    """No plan fits the memory. It stops training, but no other stage."""


def memory_advice(plan: Plan, options: Options, reason: str) -> str:
    remedies = {
        "set hardware.micro_batch to auto": plan.micro_batch > 1,
        "set hardware.recompute to auto": not plan.recompute,
        "set hardware.shard to auto": plan.data_parallel > 1 and not plan.shard,
        "raise hardware.memory_gb": plan.memory_limit is not None,
        "lower model.width, model.layers, model.context or the vocabulary": True,
    }
    return (
        f"Training does not fit in {size(options.memory_for(plan.processes))} with {plan} "
        f"({reason}). To make it fit, "
        f"{', or '.join(remedy for remedy, helps in remedies.items() if helps)}."
    )


class Search:
    def __init__(
        self,
        workload: Workload,
        options: Options,
        run_trial: Callable[[Plan], Trial],
        budget: float | None = None,
        try_kernels: Callable[[list[Case]], list[KernelTrial]] | None = None,
    ) -> None:
        self.workload, self.options = workload, options
        self.run_trial, self.try_kernels = run_trial, try_kernels
        self.budget = budget  # seconds; by default, a share of the run
        self.trials: dict[Plan, Trial] = {}
        self.kernels: list[KernelTrial] = []

    def choose(self) -> Plan:
        """Run the search. `trials` and `kernels` are its record, also when it raises."""
        if self._allowed(expected_seconds(self.workload, self.options)) >= KERNEL_SECONDS:
            self._rank_kernels()
        best = self._first_that_works()
        if best.device == "cuda":  # a trial takes many seconds, and the kernels are ranked already
            best = self._vary_layout(self._try_investing(best))
            if best.processes > 1:  # plain steps send their gradients during the backward pass
                best = self._vary(best, "graphs")
            best = self._vary(self._vary(best, "precision"), "processes")
        else:
            best = self._vary(self._vary(best, "precision"), "processes")
            if best.precision == "fp32":  # or else few of its matmuls would change
                best = self._vary(best, "matmul")
            best = self._try_investing(best)  # before the kernels, which rank differently compiled
            best = self._vary_micro_batch(self._vary(self._vary_layout(best), "attention"))
        for plan, trial in self.trials.items():
            if trial.verdict == "ok":
                self.trials[plan] = trial.but(verdict="chosen" if plan == best else "slower")
        return best

    def _rank_kernels(self) -> bool:
        """Time a GPU's rival kernels alone, once. Returns whether it has done so now."""
        try_kernels, self.try_kernels = self.try_kernels, None
        if try_kernels is None or self.options.base.device != "cuda":
            return False
        guess = next(first_guesses(self.workload, self.options))
        self.kernels = try_kernels([case for name in KERNELS for case in self._rivals(name, guess)])
        for operation in KERNELS:
            own = {x.kernel: x for x in self.kernels if x.operation == operation}
            timed = {name: x.milliseconds for name, x in own.items() if x.milliseconds}
            untried = [name for name in getattr(self.options, operation) if name not in own]
            ranked: Any = [*sorted(timed, key=timed.__getitem__), *untried]
            if ranked:  # if none works, the trials of whole steps will say why
                self.options = replace(self.options, **{operation: ranked})
        return True

    def _rivals(self, operation: str, guess: Plan) -> list[Case]:
        """List the kernels worth timing: the likeliest, and those that are quick to build."""
        names, shape = getattr(self.options, operation), self.workload.shape
        is_patient = (self.budget or 0) >= BUDGET_SECONDS  # only a budget that the user set is
        plans = [guess.but(**{operation: name}) for name in names if name != "math"]
        plans = [
            plan
            for plan in filter(self.options.allows, plans)
            if plan == guess or is_patient or not kernel_of(operation, plan).compiles(plan)
        ]
        return [Case(operation, shape, plan) for plan in plans if len(names) > 1]

    def _first_that_works(self) -> Plan:
        """Find a plan that runs. Fewer processes are the last resort, unless memory is short."""
        for index in range(len(self.options.processes)):
            options = replace(self.options, processes=self.options.processes[index:])
            for guess in first_guesses(self.workload, options):
                trial = self._in_any_layout(guess)
                if trial.verdict == "ok":
                    return trial.plan
                if trial.verdict == "out of memory":
                    raise DoesNotFit(memory_advice(trial.plan, self.options, trial.reason))
                if self._rank_kernels():  # which finds a faulty kernel sooner than more steps do
                    return self._first_that_works()
        reasons = dict.fromkeys(trial.reason for trial in self.trials.values())
        raise LmkilnError(
            f"No plan works on {self.options.base.device}: {'; '.join(reasons)}. "
            "Set any pinned hardware key to auto, or choose another hardware.device."
        )

    def _in_any_layout(self, guess: Plan) -> Trial:
        """Try the guess, and then its kernels in other layouts while a layout may be at fault."""
        trials = [self._shrink_to_fit(guess)]
        others = [x.plan for x in predict_layouts(guess, self.workload, self.options)[1:] if x.fits]
        for plan in others[:LAYOUTS]:
            last = trials[-1]
            if last.verdict == "ok" or not (last.plan.splits_layers or last.is_out_of_memory):
                break
            trials.append(self._shrink_to_fit(plan or guess))
        return next((x for x in reversed(trials) if not x.is_out_of_memory), trials[0])

    def _shrink_to_fit(self, plan: Plan) -> Trial:
        while (trial := self._try(plan)).verdict == "out of memory":
            if plan.micro_batch > 1 and not self.options.micro_batch:
                plan = plan.but(micro_batch=-(-plan.micro_batch // 2))
            elif plan.reduce_once:
                plan = plan.but(reduce_once=False)
            elif not plan.recompute and True in self.options.recompute:
                plan = plan.but(recompute=True)
            elif plan.graphs and False in self.options.graphs:
                plan = plan.but(graphs=False)
            elif (
                not (plan.shard or plan.graphs)
                and True in self.options.shard
                and plan.data_parallel > 1
            ):
                plan = plan.but(shard=True)
            else:
                break
        return trial

    def _vary(self, best: Plan, axis: str) -> Plan:
        for value in getattr(self.options, axis):
            plan = best.but(**{axis: value})
            if axis in ("precision", "processes") and plan != best:
                plan = fitted(plan, self.workload, self.options)
            for operation in unsuited(plan) if axis == "precision" else ():
                others = (plan.but(**{operation: x}) for x in getattr(self.options, operation))
                plan = next((x for x in others if operation not in unsuited(x)), plan)
            if not self.options.allows(plan) or plan == best:
                continue
            if self._cannot_win(plan, best, axis):
                self._skip(plan, "its matmuls are too slow for it to win")
            elif self._speed(plan) > NOISE * self._speed(best):
                best = plan
        return best

    def _vary_layout(self, best: Plan) -> Plan:
        """Try the layouts that might be faster. Plain data parallelism wins unless it is slower."""
        fitting = [x for x in predict_layouts(best, self.workload, self.options) if x.fits]
        for place, prediction in enumerate(fitting):
            if (plan := prediction.plan) is None or plan.layout == best.layout:
                if not best.divides_model:
                    break  # the rest are predicted to be slower
            elif not plan.divides_model:
                if NOISE * self._speed(plan) >= self._speed(best):
                    return plan
            elif (
                place < LAYOUTS
                and prediction.cost <= LAYOUT_DOUBT * fitting[0].cost
                and self._speed(plan) > NOISE * self._speed(best)
            ):
                best = plan
        return best

    def _cannot_win(self, plan: Plan, best: Plan, axis: str) -> bool:
        """Return whether the plan is a GPU's fallback whose matmul ceiling is below the best.

        A fallback can win for a model too small for many GPUs, or if fp16 has no tensor cores.
        """
        if plan.device == "cpu" or axis not in ("precision", "processes"):
            return False
        order = list(getattr(self.options, axis))
        if order.index(getattr(plan, axis)) < order.index(getattr(best, axis)):
            return False
        flops = self.options.matmul_flops
        if axis == "precision" and flops.get(plan.precision, 0) < flops.get(best.precision, 0):
            return True
        most = BEST_SHARE * ceiling(self.workload, self.options, plan.precision, plan.processes)
        return most <= self._speed(best)

    def _vary_micro_batch(self, best: Plan) -> Plan:
        """Grow the micro-batch while that pays, or else take the smallest that is about as fast."""
        if self.options.micro_batch:
            return best
        start, sizes = best, micro_batches_for(self.workload, best)
        for larger in reversed([n for n in sizes if n > start.micro_batch]):
            if self._speed(plan := best.but(micro_batch=larger)) <= NOISE * self._speed(best):
                break
            best = plan
        if best != start:
            return best
        fastest = self._speed(best)
        for smaller in (n for n in sizes if n < start.micro_batch):
            if NOISE * self._speed(plan := best.but(micro_batch=smaller)) < fastest:
                break
            best, fastest = plan, max(fastest, self._speed(plan))
        return best

    def _try_investing(self, best: Plan) -> Plan:
        """Try Triton's blocks or compiling, if the run at its measured speed would repay that."""
        run, plan = self.workload.tokens / self._speed(best), best
        guess = next(first_guesses(self.workload, self.options, run))
        if best.block == "torch" and self.options.allows(best.but(block=guess.block)):
            plan = best.but(block=guess.block)
        if not plan.compile and True in self.options.compile:
            if compiling(self.workload, plan).is_repaid(run):
                plan = plan.but(compile=True)
            elif plan == best:
                reason = f"a run of {duration(run)} would not repay compiling"
                self._skip(best.but(compile=True), reason)
        speed = self._try(plan).tokens_per_second or 0 if self.budget is None else self._speed(plan)
        return plan if speed > NOISE * self._speed(best) else best

    def _skip(self, plan: Plan, reason: str) -> None:
        self.trials.setdefault(plan, Trial(plan=plan, verdict="skipped", reason=reason))

    def _try(self, plan: Plan) -> Trial:
        if plan not in self.trials:
            self.trials[plan] = self.run_trial(plan)
        return self.trials[plan]

    def _speed(self, plan: Plan) -> float:
        """Measure tokens a second; 0 if the plan fails, or if there is no time left to try it."""
        if plan not in self.trials and not self._has_time():
            self._skip(plan, "the time budget is spent")
        return self._try(plan).tokens_per_second or 0

    def _has_time(self) -> bool:
        fastest = max(trial.tokens_per_second or 0 for trial in self.trials.values())
        spent = sum(trial.seconds for trial in self.trials.values())
        spent += KERNEL_SECONDS * bool(self.kernels)
        return spent < self._allowed(self.workload.tokens / fastest)

    def _allowed(self, run: float) -> float:
        """Return the seconds that tuning may take, for a run of that many."""
        return min(BUDGET_SECONDS, BUDGET_SHARE * run) if self.budget is None else self.budget
