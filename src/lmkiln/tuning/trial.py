"""One trial: check a plan, and measure the real step's time and memory, in its own processes."""

import gc
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import load_file
from torch import Tensor

from lmkiln.config import Config
from lmkiln.console import size
from lmkiln.data.shards.format import TokenStream
from lmkiln.distributed.ranks import Rank
from lmkiln.distributed.tensors import local
from lmkiln.hardware.isolation import Failure, FailureKind, bytes_saved_by_fork, run_isolated
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import (
    free_bytes,
    limit_allocator,
    peak_bytes,
    process_peak_bytes,
    seconds_each,
)
from lmkiln.model.store import starting_model
from lmkiln.training.config import mean_flops
from lmkiln.training.step import Trainer
from lmkiln.tuning.estimate import predict_memory, rounds_in_step
from lmkiln.tuning.options import usable_memory
from lmkiln.tuning.verify import FixedTrainer, verify
from lmkiln.tuning.workload import Workload

TIMING_SECONDS, TIMING_SHARE = 0.4, 0.1  # at most; and at most that share of the run
OWN_OPTIMIZER = "your optimizer's step is not replayed, as a graph would freeze its rates"

Verdict = Literal["chosen", "slower", "skipped", "ok"] | FailureKind


class Trial(Config):
    plan: Plan
    verdict: Verdict
    reason: str = ""
    tokens_per_second: float | None = None
    val_tokens_per_second: float | None = None
    memory_bytes: int | None = None  # in tensors, of the process that held most
    process_memory_bytes: int | None = None  # with the libraries' and the allocator's own
    error: float | None = None  # the largest, relative to the reference
    seconds: float = 0.0  # that the trial took

    @property
    def is_out_of_memory(self) -> bool:
        return self.verdict == "out of memory"

    def but(self, **changes: object) -> "Trial":
        return self.model_copy(update=changes)


def measure(
    workload: Workload, plan: Plan, reference: Path, rank: Rank, timing: float = TIMING_SECONDS
) -> Trial:
    """Run one rank's part of a trial. The step is timed for about `timing` seconds."""
    limit = usable_memory(plan, free_bytes(rank.device))
    # A CPU's allocator does not refuse: the system swaps, or kills a process of its own choice.
    if plan.device == "cpu" and (predicted := predict_memory(workload, plan)) > 1.5 * limit:
        raise Failure("out of memory", f"would need about {size(predicted)} of {size(limit)}")
    limit_allocator(rank.device, limit)
    trial = _time_step(workload, plan, rank, timing)
    if (used := trial.memory_bytes or 0) > limit:
        raise Failure("out of memory", f"needs {size(used)} of {size(limit)}")
    trial = trial.but(
        process_memory_bytes=(trial.process_memory_bytes or 0) + bytes_saved_by_fork(plan)
    )
    gc.collect()
    return trial.but(error=verify(workload, plan, rank, load_file(reference)))


def trial_trainer(workload: Workload, plan: Plan, rank: Rank) -> Trainer:
    """Build a trainer as a run from scratch does."""
    (model, weights), plugin = starting_model(workload.shape, seed=0), workload.optimizer_plugin
    return FixedTrainer(model, workload.settings(), plan, rank, lambda: None, plugin, weights)


def tensors_held(trainer: Trainer) -> list[Tensor]:
    """Return the tensors that outlast a step, and free those that the next step makes anew."""
    held = [*trainer.model.state_dict().values(), *trainer.optimizer.state().values()]
    if trainer.pipeline:
        trainer.pipeline.release()
    if trainer.plan.shard:
        trainer.gradients.clear()
    return [*map(local, held), *trainer.casts.values(), *trainer.gradients.tensors()]


def _time_step(workload: Workload, plan: Plan, rank: Rank, timing: float = TIMING_SECONDS) -> Trial:
    """Time a step from its fixed part and two micro-batches, or one round of a pipeline."""
    shape, sequences = workload.shape, workload.busiest_rank(plan.data_parallel)
    trainer, (rounds, length) = trial_trainer(workload, plan, rank), rounds_in_step(workload, plan)
    timed = min(sequences, (length if trainer.pipeline else 2) * plan.micro_batch)
    tokens = torch.randint(shape.vocab_size, (timed, shape.context + 1))
    val_length = plan.data_parallel * plan.pipeline_parallel * plan.micro_batch * shape.context
    val_stream = TokenStream([torch.randint(shape.vocab_size, (val_length + 1,)).numpy()])
    inputs, targets = tokens[:, :-1].to(rank.device), tokens[:, 1:].to(rank.device)
    keys = torch.arange(timed, device=rank.device) if shape.dropout else None

    def step(whole: bool = False) -> None:
        trainer.draw_candidates(0, targets, whole=whole)
        trainer.update(trainer.backward(inputs, targets, keys)[1], lr_factor=0.1)

    def step_and_validate(whole: bool = False) -> None:
        step(whole)
        trainer.validate(val_stream)

    def seconds(work: Callable[[], object], share: float = 1.0) -> float:
        return seconds_each(work, rank, budget=share * timing)

    # A run that samples its softmax is timed so, and must also have memory for the whole one.
    phases = [partial(step_and_validate, whole) for whole in (True, False)[not trainer.sampled :]]
    for phase in phases:
        for _ in range(3 if plan.graphs else 1):  # to compile, warm the allocator, and capture
            phase()
    step_seconds = seconds(step, 0)
    each = rank.sum(step_seconds) / rank.world_size  # the ranks must agree on how long to go on
    if (timing := min(timing, TIMING_SHARE * workload.steps * each * sequences / timed)) > 2 * each:
        step_seconds = seconds(step)
    if timed < sequences:
        is_padded = plan.has_fixed_shapes or trainer.pipeline
        computed = rounds * length * plan.micro_batch if is_padded else sequences
        more = seconds(lambda: trainer.accumulate(inputs, targets, keys))
        if plan.reduce_once and not trainer.pipeline:
            # Further micro-batches send nothing, so time the second one alone.
            first = inputs[: plan.micro_batch], targets[: plan.micro_batch], keys
            more = max(more / 4, 2 * (more - seconds(lambda: trainer.accumulate(*first))))
        step_seconds += more * (computed / timed - 1)
    step_seconds *= workload.flops_per_token / mean_flops(workload.shape, workload.candidates, 1)
    val_seconds = seconds(lambda: trainer.validate(val_stream), 0.1)
    memory = process_memory = process_peak_bytes(rank.device)
    if not plan.graphs:  # a replay allocates nothing, so with graphs their whole pool counts
        memory = max(peak_bytes(rank.device, phase, tensors_held(trainer)) for phase in phases)
    return Trial(
        plan=plan,
        verdict="ok",
        reason=OWN_OPTIMIZER if plan.graphs and workload.optimizer_plugin else "",
        tokens_per_second=round(workload.batch_tokens / step_seconds, 1),
        val_tokens_per_second=round(val_length / val_seconds, 1),
        memory_bytes=memory,
        process_memory_bytes=process_memory,
    )


Measure = Callable[[Workload, Plan, Path, Rank], Trial]


def run_trial(
    workload: Workload, plan: Plan, reference: Path, deadline: float, work: Measure = measure
) -> Trial:
    started = time.monotonic()
    try:
        ranks = run_isolated(partial(work, workload, plan, reference), plan, deadline)
        trial = min(ranks, key=lambda trial: trial.tokens_per_second or 0).but(
            memory_bytes=max(trial.memory_bytes or 0 for trial in ranks),
            error=max(trial.error or 0 for trial in ranks),
        )
    except Failure as failure:
        trial = Trial(plan=plan, verdict=failure.kind, reason=failure.reason)
    return trial.but(seconds=round(time.monotonic() - started, 2))
