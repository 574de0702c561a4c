"""Check every kernel that a device is offered, so that one's crash or hang hides no other."""

import json
import math
import signal
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch

from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.config import Attention, LossKernel
from lmkiln.hardware.isolation import Failure
from lmkiln.hardware.plan import Plan
from lmkiln.model.shape import Shape
from lmkiln.selfcheck.kernel_errors import attention_error, loss_error
from lmkiln.selfcheck.parts import isolated, require
from lmkiln.tuning.options import Options
from lmkiln.tuning.verify import TOLERANCE

PATIENCE = 100.0  # seconds for one kernel, its compilation included
Row = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    plan: Plan
    error: Callable[[torch.device], float]
    offered: bool = True


def kernel_cases(shape: Shape, causal: Options, masked: Options, *, fp8: bool) -> list[Case]:
    """List every kernel, given the tuner's options for a causal model and for a masked one.

    What the tuner would never try, such as flash with a mask on a GPU, is not offered. So it is
    decided before anything runs, and no failure can be taken for it.
    """
    base, cases = causal.base.but(precision=causal.precision[0]), []
    for name in get_args(Attention):
        plan = base.but(attention=name)
        for options, mask in ((causal, "causal"), (masked, "documents and window")):
            error = partial(attention_error, shape, plan, options is masked)
            offered = name in options.attention and options.allows(plan)
            cases.append(Case(f"{name} attention, {mask}", plan, error, offered))
    for name in get_args(LossKernel):
        plan = base.but(loss=name)
        error = partial(loss_error, shape, plan)
        cases.append(Case(f"{name} loss", plan, error, name in causal.loss))
    plan = base.but(precision="fp8", loss=causal.loss[0])
    return [*cases, Case("fp8 head", plan, partial(loss_error, shape, plan), fp8)]


def check_kernels(shape: Shape, plans: Sequence[Plan], rank: Rank) -> list[Row]:
    """Return a row for each kernel that the plans name, as checked on the plans' device."""
    cases = {}
    for plan in plans:
        for masked, mask in ((False, "causal"), (True, "documents and window")):
            error = partial(attention_error, shape, plan, masked)
            cases[f"{plan.attention} attention, {mask}"] = plan, error
        cases[f"{plan.loss} loss"] = plan, partial(loss_error, shape, plan)
    rows: list[Row] = []
    with suppress(Failure):  # the rows tell of it
        check_cases([Case(name, *case) for name, case in cases.items()], rows)
    return rows


def check_cases(cases: Sequence[Case], rows: list[Row], patience: float = PATIENCE) -> None:
    """Add a row for each case to `rows`, and fail unless every one that is offered is right.

    The cases share a process, since one takes seconds to start on a GPU. After a crash the rest
    get a new one: a CUDA error spoils its process for good.
    """
    waiting = []
    for case in cases:
        verdict = "unfinished" if case.offered else "not offered"
        rows.append({"kernel": case.name, "precision": case.plan.precision, "verdict": verdict})
        if case.offered:
            waiting.append((case, rows[-1]))
    while waiting:
        waiting = waiting[_check_until_crash(waiting, patience) :]
    faults = [row for row in rows if row["verdict"] not in ("right", "not offered")]
    require(not faults, "; ".join(f"{row['kernel']}: {row['reason']}" for row in faults))


def _check_until_crash(waiting: Sequence[tuple[Case, Row]], patience: float) -> int:
    """Fill in rows from one process. Returns how many, counting the case that ended it."""
    cases = [case for case, _ in waiting]
    with tempfile.NamedTemporaryFile("r", prefix="lmkiln-") as results:
        try:
            isolated(partial(_measure, cases, Path(results.name), patience), cases[0].plan)
            crash = None
        except Failure as failure:
            crash = failure
        finally:  # also when the check is cut short
            errors = [json.loads(line) for line in results]
            for (case, row), error in zip(waiting, errors, strict=False):
                row |= _judged(error, TOLERANCE[case.plan.precision])
    if crash is None:
        return len(errors)
    last = min(len(errors), len(cases) - 1)
    if signal.SIGALRM.name in crash.reason:
        waiting[last][1].update(verdict="hung", reason=f"no answer within {patience:.0f} s")
    else:
        waiting[last][1].update(verdict="crashed", reason=crash.reason)
    return last + 1


def _measure(cases: Sequence[Case], results: Path, patience: float, rank: Rank) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # it ends even a process stuck in the driver
    for case in cases:
        signal.setitimer(signal.ITIMER_REAL, patience)
        error = case.error(rank.device)
        with results.open("a") as file:
            print(json.dumps(error), file=file)
    signal.setitimer(signal.ITIMER_REAL, 0)


def _judged(error: float, tolerance: float) -> Row:
    if not math.isfinite(error):
        return {"verdict": "wrong", "error": None, "reason": "its result is not finite"}
    if error > tolerance:
        return {"verdict": "wrong", "error": error, "reason": f"it is off the CPU's by {error:.2g}"}
    return {"verdict": "right", "error": error}
