"""The training loop, as every rank runs it."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from lmkiln.console import count, progress, say, warn
from lmkiln.data.shards.batches import inputs_and_targets, training_batches
from lmkiln.data.shards.mixture import MixtureOrder
from lmkiln.data.shards.order import share
from lmkiln.data.shards.packed import RowOrder
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import Stopped
from lmkiln.files import digest
from lmkiln.model.dropout import sequence_keys
from lmkiln.training.agreement import agreed_plan
from lmkiln.training.data import fitted_settings, order_and_held_out
from lmkiln.training.history import (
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
from lmkiln.training.results import write_results
from lmkiln.training.resume import Checkpoints
from lmkiln.training.start import starting_trainer
from lmkiln.training.validation import Validation


def train(
    job: Job,
    rank: Rank,
    stop_requested: Callable[[], bool] = lambda: False,
    heartbeat: Callable[[], object] = lambda: None,
) -> None:
    settings, tokenizer = fitted_settings(job), load_tokenizer(Path(job.tokenizer))
    order, held_out = order_and_held_out(job, settings, tokenizer.hash)
    plan = agreed_plan(job, rank, order.sequences)
    trainer = starting_trainer(job, settings, plan, rank, heartbeat)
    if rank.leads:
        of_sources = order.epochs(settings.steps).items()
        epochs = ", ".join(f"{n:.2f} epochs{f' of {name}' * bool(name)}" for name, n in of_sources)
        say(
            f"Training {count(trainer.model.shape.trained_parameters)} parameters for "
            f"{settings.steps:,} steps ({epochs}) on {plan}."
        )

    with closing(Checkpoints(job, trainer)) as run:
        for earlier, segment in zip([None, *settings.lineage], settings.segments, strict=True):
            if earlier and earlier.optimizer_state == "reset" and len(run.log) == segment.start:
                trainer.reset_optimizer()
            if len(run.log) < segment.stop:
                _train_segment(run, order, Validation(trainer, held_out, segment), stop_requested)
        run.save_now()  # the run is not safe until DVC has its outputs
    write_results(job, trainer, tokenizer, run)


def _train_segment(
    run: Checkpoints,
    order: MixtureOrder | RowOrder,
    validation: Validation,
    stop_requested: Callable[[], bool],
) -> None:
    """Take the steps of one schedule: those of the whole run, unless it has been extended."""
    job, trainer, rank, log, segment = run.job, run.trainer, run.rank, run.log, validation.steps
    model, settings, steps = trainer.model, trainer.settings, range(len(log), segment.stop)
    rows = share(order.sequences, trainer.mesh.data.index, trainer.mesh.data.size)
    batches = training_batches(order, steps, rows, rank.device)
    peak_lr = settings.adam_lr if model.shape.lora_rank else settings.lr
    is_final = segment.stop == settings.steps
    keeps_best = is_final and settings.keep == "best"
    patience = settings.patience if is_final else "none"

    def rescore(step: int) -> float:
        tokens = torch.from_numpy(order.read(step, rows)).to(rank.device)
        return trainer.score(*inputs_and_targets(tokens), order.scored(step))

    judge = partial(
        why_skip, fp16=trainer.loss_scale.enabled, spikes=settings.spikes, rescore=rescore
    )
    if lost_patience(curve := validation_curve(log, segment.start), patience):
        return
    first_row = StartRow()
    if steps.start == segment.start:
        model.set_step(segment.start + 1, segment.stop)
        curve[segment.start] = validation.of_subset(segment.start)
        first_row["start_loss"] = curve[segment.start]
        if job.chat:
            first_row["loss_before"] = validation.of_all(0) if validation.stride > 1 else curve[0]
        if keeps_best:
            run.keep_as_best()

    title = "chat" if job.chat else "train"
    with progress(title, segment.stop, start=steps.start, show=rank.leads) as report:
        for step in steps:
            started, lr_factor, done = time.perf_counter(), settings.lr_factor(step), step + 1
            model.set_step(done, segment.stop)
            _seed_plugins(job, step, rank.index)
            keys = None
            if model.shape.dropout:
                keys = sequence_keys(settings.seed, step, rows).to(rank.device)
            loss, norm = trainer.backward(*next(batches), keys, order.scored(step))
            if not (fault := judge(loss, norm, log)):
                # Saved here, between backward and update: this loss has just vouched for the
                # weights, so an update that ruined them can never reach a checkpoint.
                if run.save_if_due(stop=stop_requested()):
                    raise Stopped(
                        f"Stopped after step {step:,}, and saved up to step "
                        f"{run.saver.saved_step:,}. The same command resumes."
                    )
                _seed_plugins(job, step, None)  # every rank must make the same update
                trainer.update(norm, lr_factor)
            speed = settings.batch_tokens / (time.perf_counter() - started)

            row = LogRow(
                step=done,
                loss=finite(loss),
                lr=peak_lr * lr_factor,
                grad_norm=finite(norm),
                tokens_per_second=round(speed, 1),
            )
            if step == segment.start:
                row = {**row, **first_row}
            if fault:
                row["skipped"] = fault
                require_progress([*log, row], settings.steps, settings.spikes)
                if rank.leads:
                    warn(f"Step {done:,} is skipped: {fault}.")
            if validation.is_due(done):
                row["val_loss"] = curve[done] = validation.of_subset(done)
                if keeps_best and best_step(curve) == done:
                    run.keep_as_best()
            ends = done == segment.stop or (done in curve and lost_patience(curve, patience))
            if ends and validation.stride > 1:
                row["subset_loss"], row["val_loss"] = curve[done], validation.of_all(done)
            run.add(row)
            validated = f"  val {curve[max(curve)]:.3f}" if curve else ""
            report(done, f"loss {loss:.3f}{validated}  {speed:,.0f} tokens/s")
            if ends:
                return


def _seed_plugins(job: Job, step: int, rank: int | None) -> None:
    """Make what a user's code draws, such as dropout masks, the same when a run is resumed."""
    if job.plugins:
        torch.manual_seed(int(digest([job.train.seed, step, rank])[:15], 16))
