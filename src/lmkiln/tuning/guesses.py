"""The plans that are likeliest to win, before any has been tried."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from lmkiln.hardware.config import Precision
from lmkiln.hardware.plan import Plan
from lmkiln.tuning.layouts import ASSUMED_FLOPS, USUAL_SHARE, fitted
from lmkiln.tuning.options import Options
from lmkiln.tuning.workload import Workload


class Investment(NamedTuple):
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

# How unlikely a plan becomes with each step down a list of options. The last gives way first.
FALLBACK_COST = {"precision": 3, "attention": 1, "loss": 1, "block": 1, "matmul": 1, "graphs": 1}


def compiling(workload: Workload, plan: Plan) -> Investment:
    if plan.block == "torch":
        return COMPILING[plan.device]
    return COMPILING_SKIPS if workload.shape.architecture.skips else COMPILING_TABLES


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
    """Yield every combination of kernels, the likeliest winner first, and as it would run.

    So on a GPU the first is compiled, if a run of that many `seconds` repays it. A CPU has
    precisions and process counts to compare before that, which is quicker uncompiled.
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
