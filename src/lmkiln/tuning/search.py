"""From trials to a plan: find one that works, then improve it one part at a time.

Nothing here touches a device or a clock. It is given the function that runs a trial.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

from lmkiln.console import duration, size
from lmkiln.errors import LmkilnError
from lmkiln.hardware.config import Precision
from lmkiln.hardware.plan import Plan
from lmkiln.tuning.layouts import (
    ASSUMED_FLOPS,
    USUAL_SHARE,
    fitted,
    micro_batches_for,
    predict_layouts,
    weighed_seconds,
)
from lmkiln.tuning.options import Options
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.workload import Workload

NOISE = 1.03  # a change must win by this much
BUDGET_SHARE, BUDGET_SECONDS = 0.1, 600.0  # of the run, and at most
# What compiling is expected to cost when cold, in seconds, and the share of the run it saves.
COMPILING = {"cpu": (45.0, 0.2), "mps": (60.0, 0.15), "cuda": (60.0, 0.35)}
BEST_SHARE = 0.8  # of the measured matmul ceiling: what no step exceeds
LAYOUTS, LAYOUT_DOUBT = 3, 1.5  # the most that are tried, and how far off a prediction may be
# How unlikely a plan becomes with each step down a list of options, as `first_guesses` counts.
FALLBACK_COST = {"precision": 3, "attention": 1, "loss": 1, "matmul": 1, "compile": 1}


class DoesNotFit(LmkilnError):
    """No plan fits the memory. It stops training, but no other stage."""


def repays_compiling(device: str, seconds: float) -> bool:
    """Return whether compiling repays its cost in a run of that many seconds uncompiled."""
    cost, saving = COMPILING[device]
    return saving * seconds >= cost


def ceiling(workload: Workload, options: Options, precision: Precision, gpus: int) -> float:
    """Return the tokens a second that those GPUs' matmuls allow; 0 if they were not measured."""
    flops = options.matmul_flops.get("bf16" if precision == "fp8" else precision, 0)
    return gpus * flops / workload.shape.flops_per_token


def first_guesses(workload: Workload, options: Options) -> Iterator[Plan]:
    """Yield every combination of kernels, the likeliest winner first, and as it would run.

    So on a GPU the first is compiled, if the run is long enough. A CPU has precisions and process
    counts to compare before that, which is quicker uncompiled.
    """
    base = options.base.but(processes=options.processes[0])
    speed = ceiling(workload, options, options.precision[0], base.processes)
    speed = speed or base.processes * ASSUMED_FLOPS / workload.shape.flops_per_token
    seconds = workload.tokens / (USUAL_SHARE * speed)
    axes = {name: list(getattr(options, name)) for name in FALLBACK_COST}
    if base.device != "cpu" and repays_compiling(base.device, seconds):
        axes["compile"].sort(reverse=True)
    else:
        del axes["compile"][1:]

    def cost(values: dict[str, object]) -> int:
        return sum(FALLBACK_COST[name] * axes[name].index(values[name]) for name in axes)

    combinations = (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))
    for values in sorted(combinations, key=cost):
        if options.allows(plan := base.but(**values)):
            yield fitted(plan, workload, options)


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
    ) -> None:
        self.workload, self.options, self.run_trial = workload, options, run_trial
        self.budget = budget  # seconds; by default, a share of the run
        self.trials: dict[Plan, Trial] = {}

    def choose(self) -> Plan:
        """Run the search. `trials` is its record, also when it raises."""
        best = self._first_that_works()
        if best.device == "cpu":
            best = self._vary(self._vary(best, "precision"), "processes")
            if best.precision == "fp32":  # or else few of its matmuls would change
                best = self._vary(best, "matmul")
        best = self._try_compiling(best)  # before the kernels, which rank differently compiled
        best = self._vary_layout(best)
        best = self._vary(self._vary_micro_batch(self._vary(best, "attention")), "loss")
        if best.device != "cpu":
            best = self._vary(self._vary(best, "precision"), "processes")
        for plan, trial in self.trials.items():
            if trial.verdict == "ok":
                self.trials[plan] = trial.but(verdict="chosen" if plan == best else "slower")
        return best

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
            elif not plan.shard and True in self.options.shard and plan.data_parallel > 1:
                plan = plan.but(shard=True)
            else:
                break
        return trial

    def _vary(self, best: Plan, axis: str) -> Plan:
        for value in getattr(self.options, axis):
            plan = best.but(**{axis: value})
            if axis in ("precision", "processes") and plan != best:
                plan = fitted(plan, self.workload, self.options)
            if not self.options.allows(plan) and axis == "precision":
                kernels = (plan.but(attention=name) for name in self.options.attention)
                plan = next(filter(self.options.allows, kernels), plan)
            if not self.options.allows(plan) or plan == best:
                continue
            if self._cannot_win(plan, best, axis):
                reason = "a fallback, which its matmuls' speed rules out"
                self.trials.setdefault(plan, Trial(plan=plan, verdict="skipped", reason=reason))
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
                and weighed_seconds(prediction) <= LAYOUT_DOUBT * weighed_seconds(fitting[0])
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

    def _try_compiling(self, best: Plan) -> Plan:
        """Try the plan compiled, if that would repay its cost and fits any budget of the user's."""
        if best.compile or True not in self.options.compile:
            return best
        plan, run = best.but(compile=True), self.workload.tokens / self._speed(best)
        if plan not in self.trials and not repays_compiling(best.device, run):
            reason = f"a run of {duration(run)} would not repay compiling"
            self.trials[plan] = Trial(plan=plan, verdict="skipped", reason=reason)
            return best
        speed = self._try(plan).tokens_per_second or 0 if self.budget is None else self._speed(plan)
        return plan if speed > NOISE * self._speed(best) else best

    def _try(self, plan: Plan) -> Trial:
        if plan not in self.trials:
            self.trials[plan] = self.run_trial(plan)
        return self.trials[plan]

    def _speed(self, plan: Plan) -> float:
        """Measure tokens a second; 0 if the plan fails, or if there is no time left to try it."""
        if plan not in self.trials and not self._has_time():
            self.trials[plan] = Trial(
                plan=plan, verdict="skipped", reason="the time budget is spent"
            )
        return self._try(plan).tokens_per_second or 0

    def _has_time(self) -> bool:
        fastest = max(trial.tokens_per_second or 0 for trial in self.trials.values())
        budget = min(BUDGET_SECONDS, BUDGET_SHARE * self.workload.tokens / fastest)
        spent = sum(trial.seconds for trial in self.trials.values())
        return spent < (budget if self.budget is None else self.budget)
