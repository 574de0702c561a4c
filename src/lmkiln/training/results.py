"""What a finished run leaves: the model, and the record of how it was trained."""

import json
import statistics
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.console import detail, say, warn
from lmkiln.data.shards.format import open_streams
from lmkiln.data.shards.prompts import write_prompts
from lmkiln.data.tokenizer.tokenizers import Tokenizer, load_tokenizer
from lmkiln.files import digest, replacing_folder, write_text, write_versioned
from lmkiln.hardware.memory import process_peak_bytes
from lmkiln.model.build import Model, build_model
from lmkiln.model.config import ModelConfig
from lmkiln.model.shape import read_shape
from lmkiln.model.store import load_into, save_model
from lmkiln.training.config import TrainConfig
from lmkiln.training.data import order_and_held_out, validation_streams
from lmkiln.training.extension import final_state, write_final_state
from lmkiln.training.history import LogRow, best_step, validation_curve
from lmkiln.training.job import Job
from lmkiln.training.length import epoch_tokens
from lmkiln.training.resume import Checkpoints
from lmkiln.training.state import gather, gathered_model, scatter
from lmkiln.training.step import Trainer, model_state
from lmkiln.training.validation import Validation
from lmkiln.training.verdict import (
    UNTRAINED,
    Outcome,
    advising_on,
    chat_verdict,
    is_sound,
    unigram_loss,
    verdict,
)

VERSION = 1
WARM_UP_STEPS = 2  # they hold compilation and first allocations
CURVE_POINTS = 1000


def write_results(job: Job, trainer: Trainer, tokenizer: Tokenizer, run: Checkpoints) -> None:
    """Write the model, log and metrics on rank 0. Every rank calls it, to gather the shards."""
    peak_memory, log = process_peak_bytes(trainer.rank.device), run.log
    settings = trainer.settings
    order, held_out = order_and_held_out(job, settings, tokenizer.hash)
    kept_step, val_loss = _keep_weights(run, Validation(trainer, held_out, settings.segments[-1]))
    extends = job.checkpoint.final_state and kept_step == settings.steps and not job.chat
    state = final_state(trainer, run.spill) if all(trainer.rank.gather(extends)) else None
    model = gathered_model(trainer.model, trainer.rank, run.spill) if run.spill else trainer.model
    if model is None or not trainer.rank.leads:
        return
    with replacing_folder(Path(job.model_out)) as new:
        as_planned = kept_step == job.train.steps and job.train.epochs == "none"
        save_model(
            model, tokenizer.hash, new, None if as_planned else kept_step * settings.batch_tokens
        )
        tokenizer.save(new)
        if not job.chat:
            write_prompts(validation_streams(job, tokenizer.hash), tokenizer, new)
        if state:
            write_final_state(state, new)
    if job.chat:
        epochs = order.epochs(len(log))[""]
        said = chat_verdict(log, kept_step, val_loss, epochs)
        own = {"val_loss_before": log[0]["loss_before"], **job.chat.counts}
    else:
        outcome = _outcome(run, model, tokenizer, kept_step, val_loss)
        epochs, said, own = len(log) * settings.batch_tokens / outcome.epoch, verdict(outcome), {}

    plans = run.plans_used()
    latest = log[plans[-1]["from_step"] :]  # the speed is that of the last machine
    speed = statistics.harmonic_mean(
        row["tokens_per_second"] for row in latest[WARM_UP_STEPS:] or latest
    )
    metrics = {
        "val_loss": val_loss,
        **own,
        "verdict": said,
        "tokens": len(log) * settings.batch_tokens,
        "epochs": round(epochs, 3),
        "kept_step": kept_step,
        "tokens_per_second": round(speed),
        "seconds": round(sum(job.train.batch_tokens / row["tokens_per_second"] for row in log)),
        "hardware": f"{plans[-1]['nodes'] * plans[-1]['processes']} x {plans[-1]['machine']}",
        "peak_memory_gb": round(peak_memory / 2**30, 3),
        "resumed_from_step": run.first_step,
        "skipped_steps": sum("skipped" in row for row in log),
    }
    if job.plugins:  # so that `lmkiln runs` tells two versions of one file apart
        metrics["code"] = digest(sorted({plugin.digest for plugin in job.plugins.values()}))[:6]
    _write_record(Path(job.train_out), log, plans, metrics)

    ceiling = job.matmul_ceiling * job.nodes.count if len(log) > run.first_step else 0
    used = speed * model.shape.flops_per_token
    share = f", {used / ceiling:.0%} of the matmul ceiling" if ceiling else ""
    detail(f"Trained to validation loss {val_loss:.4f} at {speed:,.0f} tokens/s{share}.")
    (detail if is_sound(said) else warn)(f"Verdict: {advising_on(said, None)}")


def write_untrained(
    base: Path, model: ModelConfig, model_out: Path, train_out: Path, val_shards: Path | None = None
) -> None:
    """Write the results of a run of no steps: the starting model, at the recipe's context."""
    tokenizer, shape = load_tokenizer(base), read_shape(base)
    with replacing_folder(model_out) as new:
        network = build_model(model.shape(tokenizer.vocab_size, tokenizer.end_of_text, shape))
        load_into(network, base, tokenizer.hash)
        save_model(network, tokenizer.hash, new)
        tokenizer.save(new)
        if val_shards:
            write_prompts([*open_streams(val_shards, tokenizer.hash).values()], tokenizer, new)
    metrics = {"verdict": f"{UNTRAINED}, as train.tokens is 0.", "hardware": "none"}
    counts = dict.fromkeys(("tokens", "tokens_per_second", "seconds", "skipped_steps"), 0)
    _write_record(train_out, [], [], metrics | counts)
    say(f"train.tokens is 0, so the model is {model.init} as it stands.")


def _write_record(
    folder: Path, log: list[LogRow], plans: list[dict[str, Any]], metrics: Mapping[str, object]
) -> None:
    write_text(folder / "log.jsonl", "".join(json.dumps(row) + "\n" for row in log))
    write_text(folder / "loss.csv", _curve(log))
    finished = datetime.now(UTC).isoformat(timespec="seconds")
    write_versioned(folder / "plans.json", VERSION, {"plans": plans, "finished": finished})
    write_versioned(folder / "metrics.json", VERSION, metrics)


def _keep_weights(run: Checkpoints, validation: Validation) -> tuple[int, float]:
    """Leave the weights of `train.keep` in the model, and return their step and validation loss.

    The subset nominates the best. They are kept only if they beat the last on all of the text.
    """
    trainer, last, last_loss = run.trainer, len(run.log), run.log[-1]["val_loss"]
    best = best_step(validation_curve(run.log, validation.steps.start))
    if trainer.settings.keep == "last" or best == last:
        return last, last_loss
    trainer.model.set_step(last, validation.steps.stop)
    latest = gather(weights := model_state(trainer.model), run.rank, run.spill)
    scatter(run.best, weights, run.rank)
    if (loss := validation.of_all(best)) < last_loss:
        return best, loss
    scatter(latest, model_state(trainer.model), run.rank)
    return last, last_loss


def _outcome(
    run: Checkpoints, model: Model, tokenizer: Tokenizer, kept_step: int, val_loss: float
) -> Outcome:
    job, settings = run.job, run.trainer.settings
    train = list(open_streams(Path(job.train_shards), tokenizer.hash).values())
    val = validation_streams(job, tokenizer.hash)
    epoch = epoch_tokens(map(len, train), job.model.context)
    limit, one_more = job.train.max_epochs, settings.tokens + settings.batch_tokens
    usual = TrainConfig(batch_tokens=settings.batch_tokens, optimizer=settings.optimizer)
    weights, roles = model.trained_weights(), model.roles()
    matrices = (x.detach() for name, x in weights.items() if roles[name].kind in ("matrix", "head"))
    return Outcome(
        log=run.log,
        curve=validation_curve(run.log, settings.segments[-1].start),
        val_loss=val_loss,
        kept_step=kept_step,
        unigram_loss=unigram_loss(train, val, tokenizer.vocab_size),
        weight_size=max((float(x.square().mean().sqrt()) for x in matrices), default=0),
        settings=settings,
        usual=usual.resolved(job.model),
        epoch=epoch,
        max_epochs=limit if limit != "none" and one_more > limit * epoch else None,
    )


def _curve(log: list[LogRow]) -> str:
    """Return the losses as CSV for `dvc plots`. Long runs are averaged in spans.

    A plot needs a value in every row, so `val_loss` runs straight from one validation to the next.
    """
    validated = validation_curve(log)
    steps, losses = list(validated), list(validated.values())
    taken = [row for row in log if "skipped" not in row]
    span, lines = len(taken) // CURVE_POINTS + 1, ["step,loss,val_loss\n"]
    for rows in (taken[start : start + span] for start in range(0, len(taken), span)):
        step, loss = rows[-1]["step"], statistics.fmean(row["loss"] or 0 for row in rows)
        lines.append(f"{step},{loss:.5f},{np.interp(step, steps, losses):.5f}\n")
    return "".join(lines)
