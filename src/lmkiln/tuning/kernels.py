"""Check and time kernels alone, in one process, so that one's crash or hang hides no other."""

import signal
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from lmkiln.config import Config
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.isolation import Failure, run_isolated
from lmkiln.hardware.plan import Plan
from lmkiln.model.shape import Shape
from lmkiln.tuning.operations import check_and_time

PATIENCE = 300.0  # seconds for one kernel, with its compilation and its reference


class KernelTrial(Config):
    operation: str
    kernel: str
    arch: str
    precision: str
    verdict: Literal["right", "wrong", "crashed", "hung", "not offered", "unfinished"]
    reason: str = ""
    error: float | None = None  # the largest, relative to the reference
    milliseconds: float | None = None  # for a micro-batch, forward and backward


@dataclass(frozen=True)
class Case:
    """The kernel that the plan names for the operation."""

    operation: str
    shape: Shape
    plan: Plan
    work: Callable[[str, Shape, Plan, Rank], tuple[float, float]] = check_and_time

    def trial(self, verdict: str, **found: object) -> KernelTrial:
        named = {"operation": self.operation, "kernel": getattr(self.plan, self.operation)}
        fields = (
            named
            | {"arch": self.shape.arch, "precision": self.plan.precision, "verdict": verdict}
            | found
        )
        return KernelTrial.model_validate(fields)


def try_kernels(
    cases: Sequence[Case], trials: list[KernelTrial], patience: float = PATIENCE
) -> list[KernelTrial]:
    """Add a trial of each case to `trials`, which keeps those so far if this is cut short.

    The cases share a process, since one takes seconds to start on a GPU. After a crash the rest
    get a new one: a CUDA error spoils its process for good.
    """
    first = len(trials)
    while waiting := cases[len(trials) - first :]:
        with tempfile.NamedTemporaryFile("r", prefix="lmkiln-", encoding="utf-8") as file:
            work, crash = partial(_measure, waiting, Path(file.name), patience), None
            try:
                run_isolated(work, waiting[0].plan.but(processes=1), (1 + len(waiting)) * patience)
            except Failure as failure:
                crash = failure
            finally:
                trials += (done := [KernelTrial.model_validate_json(line) for line in file])
        if crash and len(done) < len(waiting):
            hung = crash.kind == "hung" or signal.SIGALRM.name in crash.reason
            reason = f"no answer within {patience:.0f} s" if hung else crash.reason
            trials.append(waiting[len(done)].trial("hung" if hung else "crashed", reason=reason))
    return trials


def _measure(cases: Sequence[Case], results: Path, patience: float, rank: Rank) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # it ends even a process stuck in the driver
    for case in cases:
        signal.setitimer(signal.ITIMER_REAL, patience)
        try:
            error, seconds = case.work(case.operation, case.shape, case.plan, rank)
            trial = case.trial("right", error=error, milliseconds=round(1e3 * seconds, 4))
        except Failure as failure:
            trial = case.trial("wrong", reason=failure.reason)
        with results.open("a", encoding="utf-8") as file:
            print(trial.model_dump_json(), file=file)
    signal.setitimer(signal.ITIMER_REAL, 0)
