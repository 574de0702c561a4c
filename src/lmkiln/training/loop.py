"""The training loop, as every rank runs it."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from lmkiln.console import count, progress, say, warn
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.files import digest
from lmkiln.model.layers import sequence_keys
from lmkiln.model.shape import base_shape
from lmkiln.model.store import starting_model
from lmkiln.training.checkpoints import Checkpoints
from lmkiln.training.config import SAMPLED_STEPS
from lmkiln.training.history import (
    Diverged,
    LogRow,
    StartRow,
    best_step,
    finite,
    lost_patience,
    require_progress,
    validation_curve,
    why_skip,
)
from lmkiln.training.job import Job
from lmkiln.training.norms import LayerNorms
from lmkiln.training.objectives.objective import Objective, Validation, objective_of
from lmkiln.training.placement import agreed_plan
from lmkiln.training.results import write_results
from lmkiln.training.state import Heartbeat
from lmkiln.training.step import Trainer


def train(
    job: Job,
    rank: Rank,
    stop_requested: Callable[[], bool] = lambda: False,
    heartbeat: Heartbeat = lambda: None,
) -> None:
    tokenizer = load_tokenizer(Path(job.tokenizer))
    objective = objective_of(job, tokenizer)
    shape, settings = objective.shape, objective.settings
    plan = agreed_plan(job, rank, settings.batch_tokens // shape.context)
    base = Path(job.base) if base_shape(Path(job.base)) else None
    model, weights = starting_model(shape, settings.seed, base, tokenizer.hash)
    plugin = job.plugins.get(settings.optimizer)
    trainer = Trainer(model, settings, plan, rank, heartbeat, plugin, weights, objective.criterion)
    if rank.leads:
        of_sources = objective.epochs(settings.steps).items()
        epochs = ", ".join(f"{n:.2f} epochs{f' of {name}' * bool(name)}" for name, n in of_sources)
        say(
            f"Training {count(model.shape.trained_parameters)} parameters for "
            f"{settings.steps:,} steps ({epochs}) on {plan}."
        )

    if shape.ragged:
        model.set_step(settings.steps, settings.steps)
    objective.start(trainer)
    with closing(Checkpoints(job, trainer, tokenizer)) as run:
        for earlier, segment in zip([None, *settings.lineage], settings.segments, strict=True):
            if earlier and earlier.optimizer_state == "reset" and len(run.log) == segment.start:
                trainer.reset_optimizer()
            try:
                if len(run.log) < segment.stop:
                    _train_segment(run, objective, segment, stop_requested)
            except Diverged as error:
                raise LmkilnError(f"{error} {objective.divergence_advice}") from None
        run.save_now()  # the run is not safe until DVC has its outputs
    write_results(run, objective, tokenizer)


def _train_segment(
    run: Checkpoints, objective: Objective, segment: range, stop_requested: Callable[[], bool]
) -> None:
    """Take the steps of one schedule: those of the whole run, unless it has been extended."""
    trainer, rank, log, steps = run.trainer, run.rank, run.log, range(len(run.log), segment.stop)
    model, settings, batches = trainer.model, trainer.settings, objective.batches(steps, trainer)
    validation = Validation(objective, trainer, segment)
    peak_lr = settings.adam_lr if model.shape.lora_rank else settings.lr
    first_whole = segment.start + int(SAMPLED_STEPS * len(segment))
    is_final = segment.stop == settings.steps
    keeps_best = is_final and settings.keep == "best"
    patience = settings.patience if is_final else "none"

    def validate(done: int) -> float:
        curve[done] = validation.loss(done)
        if keeps_best and best_step(curve) == done:
            run.keep_as_best()
        return curve[done]

    def validate_all(done: int) -> float:
        return validation.loss(done, whole=True) if validation.stride > 1 else curve[done]

    def rescore(step: int) -> float:
        (batch,) = objective.batches(range(step, step + 1), trainer)
        return trainer.score(batch.inputs, batch.targets, batch.scored)

    def set_step(step: int) -> None:
        """A model that is compared with its own start stays as it was at the end of training."""
        model.set_step(segment.stop if model.shape.ragged else step, segment.stop)

    if lost_patience(curve := validation_curve(log, segment.start), patience):
        return
    first_row = StartRow()
    if steps.start == segment.start:
        set_step(segment.start + 1)
        first_row["start_loss"] = validate(segment.start)
        first_row |= objective.before_training(partial(validate_all, segment.start))

    with progress(objective.name, segment.stop, start=steps.start, show=rank.leads) as report:
        for step in steps:
            started, lr_factor, done = time.perf_counter(), settings.lr_factor(step), step + 1
            set_step(done)
            _seed_plugins(run.job, step, rank.index)
            (inputs, targets, scored, notes), keys = next(batches), None
            if model.shape.dropout:
                keys = sequence_keys(settings.seed, step, trainer.rows).to(rank.device)
            trainer.draw_candidates(step, targets, whole=step >= first_whole)
            loss, norm = trainer.backward(inputs, targets, keys, scored)
            fault = why_skip(loss, norm, log, trainer.loss_scale.enabled, settings.spikes, rescore)
            norms = LayerNorms(trainer) if validation.is_due(done) and not fault else None
            if not fault:
                # A normal loss shows that the weights are valid. Saving here, before the update,
                # means that weights which an update has damaged never reach a checkpoint.
                run.save_if_due(stop=stop_requested())
                _seed_plugins(run.job, step, None)  # every rank must make the same update
                trainer.update(norm, lr_factor)
            speed = notes.get("tokens", settings.batch_tokens) / (time.perf_counter() - started)

            row = LogRow(
                step=done,
                loss=finite(loss),
                lr=peak_lr * lr_factor,
                grad_norm=finite(norm),
                tokens_per_second=round(speed, 1),
            )
            row = {**row, **notes, **(first_row if step == segment.start else StartRow())}
            if norms:
                row["norms"] = norms.after_update()
            if fault:
                row["skipped"] = fault
                require_progress([*log, row], settings.steps, settings.spikes)
                if rank.leads:
                    warn(f"Step {done:,} is skipped: {fault}.")
            if validation.is_due(done):
                row["val_loss"] = validate(done)
            ends = done == segment.stop or (done in curve and lost_patience(curve, patience))
            if ends and validation.stride > 1:
                row["subset_loss"], row["val_loss"] = curve[done], validate_all(done)
            run.add(row)
            report(done, f"{_figures(row, loss, curve)}  {speed:,.0f} tokens/s")
            if ends:
                return


def _figures(row: LogRow, loss: float, curve: dict[int, float]) -> str:
    name, value, sign = ("reward", row["reward"], -1) if "reward" in row else ("loss", loss, 1)
    return f"{name} {value:.3f}" + (f"  val {0 + sign * curve[max(curve)]:.3f}" if curve else "")


def _seed_plugins(job: Job, step: int, rank: int | None) -> None:
    """Make what a user's code draws, such as dropout masks, the same when a run is resumed."""
    if job.plugins:
        torch.manual_seed(int(digest([job.train.seed, step, rank])[:15], 16))
