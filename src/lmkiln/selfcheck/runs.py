"""Short training runs on synthetic text, and what must hold of each."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

from lmkiln.checkpoint.config import CheckpointConfig
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import Stopped
from lmkiln.hardware.config import HardwareConfig
from lmkiln.hardware.isolation import Failure
from lmkiln.hardware.machine import Probe
from lmkiln.hardware.memory import limit_allocator, peak_bytes
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.pipeline.jobs import training_job
from lmkiln.selfcheck.parts import isolated, require
from lmkiln.training.config import TrainConfig
from lmkiln.training.job import Job
from lmkiln.training.launch import launch
from lmkiln.training.loop import train
from lmkiln.tuning.guesses import first_guesses
from lmkiln.tuning.options import Options, options_for
from lmkiln.tuning.workload import Workload, workload_of

# Between two runs' losses at a step, and between their first gradient norms as a share.
CURVE_TOLERANCE = {"fp32": 1e-3, "tf32": 2e-2, "fp16": 5e-2, "bf16": 5e-2, "fp8": 0.15}

Run = dict[str, Any]  # metrics.json, with the plan and the curve
Train = Callable[[Job, Rank, Callable[[], bool]], None]


@dataclass(frozen=True)
class Size:
    """One form of the check: its recipe, and the parts of its plans that are fixed."""

    model: ModelConfig
    train: TrainConfig
    vocab_size: int
    pins: HardwareConfig

    @property
    def workload(self) -> Workload:
        return workload_of(self.model, self.train, self.vocab_size)

    @property
    def speedrun(self) -> Self:
        return replace(self, model=self.model.model_copy(update={"arch": "speedrun2"}))


@dataclass(frozen=True)
class Runner:
    """Trains one recipe, whose data lies under `root`, on any plan."""

    size: Size
    probe: Probe
    root: Path
    train: Train = train

    def options(self, **pins: object) -> Options:
        pinned = self.size.pins.model_copy(update=pins)
        return options_for(self.size.workload, pinned, self.probe.machine, self.probe.all_reduce)

    def plan(self, **pins: object) -> Plan:
        """Return the plan that the tuner would try first under these pins."""
        return next(first_guesses(self.size.workload, self.options(**pins)))

    def launched(self, plan: Plan, model_out: Path | None = None) -> Run:
        """Launch training as the train stage does, but with no second attempt."""
        job = self._job(plan)
        if model_out:
            job = job.model_copy(update={"model_out": str(model_out)})
        launch(job)
        return _read_run(job)

    def direct(self, plan: Plan) -> Run:
        """Train in forked processes, which spares the seconds of a launch."""
        job = self._job(plan)
        isolated(partial(_train, self.train, job), plan)
        return _read_run(job)

    def bounded(self, plan: Plan) -> Run:
        """Train within the plan's memory limit, and measure the peak of its tensors."""
        job = self._job(plan)
        peak = isolated(partial(_train_bounded, self.train, job), plan)
        return _read_run(job) | {"peak_tensor_bytes": peak}

    def resumed(self, plan: Plan, stop_after: int) -> Run:
        """Train to a step, stop, and go on from the checkpoint with a new model and optimizer."""
        job = self._job(plan)
        isolated(partial(_stop_and_resume, self.train, job, stop_after), plan)
        return _read_run(job)

    def _job(self, plan: Plan) -> Job:
        """Return a job with an empty folder, so that no other job's checkpoint is resumed."""
        size, folder = self.size, self.root / "run"
        shutil.rmtree(folder, ignore_errors=True)
        job = training_job(size.model, size.train.resolved(size.model), plan, self.probe, self.root)
        folders = {key: str(folder / key) for key in ("run_folder", "model_out", "train_out")}
        return job.model_copy(update=folders | {"checkpoint": CheckpointConfig(restarts=0)})


def _train(train: Train, job: Job, rank: Rank) -> None:
    train(job, rank, lambda: False)


def _train_bounded(train: Train, job: Job, rank: Rank) -> int:
    assert job.plan.memory_limit
    limit_allocator(rank.device, job.plan.memory_limit)
    return peak_bytes(rank.device, partial(_train, train, job, rank), held=[])


def _stop_and_resume(train: Train, job: Job, stop_after: int, rank: Rank) -> None:
    steps = count()
    try:
        train(job, rank, lambda: next(steps) == stop_after)
    except Stopped:
        pass  # resumed below, once the traceback has let go of the first model
    else:
        raise Failure("wrong", "it did not stop when asked")
    _train(train, job, rank)


def _read_run(job: Job) -> Run:
    folder = Path(job.train_out)
    log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    used = json.loads((folder / "plans.json").read_bytes())["plans"][-1]
    return {
        **json.loads((folder / "metrics.json").read_bytes()),
        "plan": {key: used[key] for key in Plan.model_fields},  # smaller, if memory ran out
        "losses": [row["loss"] for row in log],
        "first_grad_norm": log[0]["grad_norm"],
        "trials": [],
    }


def require_learning(run: Run) -> None:
    """Fail unless every step was taken and the loss fell."""
    require(not run["skipped_steps"], f"{run['skipped_steps']} steps were skipped")
    first, last = run["losses"][0], run["losses"][-1]
    require(last < 0.9 * first, f"the loss went from {first:.3f} to {last:.3f}")


def require_agreement(run: Run, reference: Run) -> None:
    """Fail unless a run follows the reference's curve, and note the gap in it.

    The gradient's norm is compared too: the optimizers would hide a wrong scale.
    """
    require_learning(run)
    tolerance = CURVE_TOLERANCE[run["plan"]["precision"]]
    ours, theirs = ([*each["losses"], each["val_loss"]] for each in (run, reference))
    gap = run["loss_gap"] = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    require(gap <= tolerance, f"its loss differs from the reference run's by up to {gap:.3g}")
    norm, wanted = run["first_grad_norm"], reference["first_grad_norm"]
    require(
        abs(norm - wanted) <= tolerance * wanted,
        f"its first gradient has the norm {norm:.4g}, and the reference run's {wanted:.4g}",
    )
