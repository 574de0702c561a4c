"""Short training runs on synthetic text, and what must hold of each."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, islice, product
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from lmkiln.checkpoint.folder import CheckpointConfig
from lmkiln.checkpoint.progress import LOG, read_log
from lmkiln.data.shards.format import write_shards
from lmkiln.data.tokenizer.tokenizers import BpeTokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import Stopped
from lmkiln.hardware.isolation import Failure, run_isolated
from lmkiln.hardware.machine import Probe
from lmkiln.hardware.plan import HardwareConfig, Plan
from lmkiln.hardware.process import limit_allocator, peak_bytes
from lmkiln.model.config import ModelConfig
from lmkiln.pipeline.plans import training_job
from lmkiln.training.config import TrainConfig
from lmkiln.training.job import Job
from lmkiln.training.launch import launch
from lmkiln.training.loop import train
from lmkiln.tuning.options import Options, options_for
from lmkiln.tuning.search import first_guesses
from lmkiln.tuning.workload import Workload, workload_of
from lmkiln.workspace import paths

T = TypeVar("T")
# Between two runs' losses at a step, and between their first gradient norms as a share.
CURVE_TOLERANCE = {"fp32": 1e-3, "tf32": 2e-2, "fp16": 5e-2, "bf16": 5e-2, "fp8": 0.15}

Run = dict[str, Any]  # metrics.json, with the plan and the curve
Train = Callable[[Job, Rank, Callable[[], bool]], None]


class NotRun(Exception):
    """A part cannot apply here, which does not fail the check. The message says why."""


def isolated(work: Callable[[Rank], T], plan: Plan) -> T:
    """Run work in the plan's processes, and return rank 0's result. `attempt` limits its time."""
    return run_isolated(work, plan, deadline=86_400)[0]


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Failure("wrong", otherwise)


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
        return replace(self, model=self.model.model_copy(update={"arch": "speedrun3"}))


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
        launch(job := self._job(plan, model_out))
        return _read_run(job)

    def direct(self, plan: Plan, how: Callable[[Train, Job, Rank], Run] | None = None) -> Run:
        """Train in forked processes, which saves the seconds of a launch. `how` may add results."""
        job = self._job(plan)
        found = isolated(partial(how or _train, self.train, job), plan)
        return _read_run(job) | found

    def _job(self, plan: Plan, model_out: Path | None = None) -> Job:
        """Return a job with an empty folder, so that no other job's checkpoint is resumed."""
        size, folder = self.size, self.root / "run"
        shutil.rmtree(folder, ignore_errors=True)
        job = training_job(size.model, size.train.resolved(size.model), plan, self.probe, self.root)
        folders = {key: str(folder / key) for key in ("run_folder", "train_out")}
        folders["model_out"] = str(model_out or folder / "model")
        return job.model_copy(update=folders | {"checkpoint": CheckpointConfig(restarts=0)})


def _train(train: Train, job: Job, rank: Rank) -> Run:
    train(job, rank, lambda: False)
    return {}


def within_limit(train: Train, job: Job, rank: Rank) -> Run:
    """Train within the plan's memory limit, and measure the peak of its tensors."""
    assert job.plan.memory_limit
    limit_allocator(rank.device, job.plan.memory_limit)
    return {"peak_tensor_bytes": peak_bytes(rank.device, partial(_train, train, job, rank), [])}


def stopping_half_way(train: Train, job: Job, rank: Rank) -> Run:
    """Stop, and resume from the checkpoint with a new model and optimizer."""
    steps = count()
    with suppress(Stopped):
        train(job, rank, lambda: next(steps) == job.train.steps // 2)
        raise Failure("wrong", "it did not stop when asked")
    return _train(train, job, rank)


def _read_run(job: Job) -> Run:
    folder = Path(job.train_out)
    log = read_log(folder / LOG)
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


def write_synthetic_data(
    root: Path, vocab_size: int, train_tokens: int, val_tokens: int, *, document_tokens: int = 0
) -> None:
    """Write a tokenizer, and training and validation shards, where a workspace has them.

    Ids follow Zipf's law, and every second one is a fixed function of the one before. With
    `document_tokens`, end-of-text tokens cut them into documents of that mean length.
    """
    pieces = chain.from_iterable(map(bytes, product(range(256), repeat=n)) for n in (1, 2, 3))
    ranks = {piece: rank for rank, piece in enumerate(islice(pieces, vocab_size - 1))}
    tokenizer = BpeTokenizer(ranks, pattern=r"(?s).{1,16}")
    tokenizer.save(root / paths.TOKENIZER)
    generator = np.random.default_rng(0)
    for folder, length in ((paths.TRAIN_SHARDS, train_tokens), (paths.VAL_SHARDS, val_tokens)):
        ids = generator.zipf(1.3, length + length % 2) % vocab_size
        ids[1::2] = (7 * ids[::2] + 3) % vocab_size
        if document_tokens:
            ids[generator.random(len(ids)) < 1 / document_tokens] = tokenizer.end_of_text
        text = tokenizer.decode_bytes([i for i in ids[1:length].tolist() if i < len(ranks)])
        shards = [ids[:length]]
        write_shards(shards, root / folder, vocab_size, tokenizer.hash, text_bytes=len(text))
