"""The outputs of a finished run, and how `lmkiln extend` turns them back into a checkpoint."""

import json
import statistics
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from lmkiln.checkpoint.progress import LOG, read_log
from lmkiln.checkpoint.storage import Snapshot, save
from lmkiln.console import detail, say, warn
from lmkiln.data.shards.format import open_streams
from lmkiln.data.shards.prompts import write_prompts
from lmkiln.data.tokenizer.tokenizers import Tokenizer, load_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, replacing_folder, write_text, write_versioned
from lmkiln.hardware.process import process_peak_bytes
from lmkiln.model.config import ModelConfig
from lmkiln.model.protocol import Model
from lmkiln.model.shape import read_shape
from lmkiln.model.store import (
    build_model,
    load_into,
    load_weights,
    save_changes,
    save_model,
    save_weights,
)
from lmkiln.training.checkpoints import Checkpoints
from lmkiln.training.config import mean_flops
from lmkiln.training.history import LogRow, best_step, validation_curve
from lmkiln.training.job import Job
from lmkiln.training.objectives.objective import Objective, Validation
from lmkiln.training.state import gather, gathered_model, model_state, scatter
from lmkiln.training.verdict import (
    UNTRAINED,
    FinishedRun,
    is_sound,
    verdict_for_run,
)

VERSION = 1
OPTIMIZER_FILE = "optimizer.safetensors"  # in the model's folder, so that DVC shares it too
WARM_UP_STEPS = 2  # left out of the speed: they include compilation and first allocations
CURVE_POINTS = 1000


def write_results(run: Checkpoints, objective: Objective, tokenizer: Tokenizer) -> None:
    """Write the model, log and metrics on rank 0. Every rank calls it, to gather the shards."""
    job, trainer, rank, log, settings = run.job, run.trainer, run.rank, run.log, objective.settings
    peak_memory = process_peak_bytes(rank.device)
    finished = _keep_weights(run, Validation(objective, trainer, settings.segments[-1]))
    finished, shape = replace(finished, scores=objective.scores(trainer)), trainer.model.shape
    kept_step, val_loss, state, adapters = finished.kept_step, finished.val_loss, {}, {}
    gathered = partial(gather, rank=rank, spill=run.spill, heartbeat=trainer.heartbeat)
    model: Model | None = trainer.model
    if shape.lora_rank:
        adapters = gathered(model_state(trainer.model))
    elif run.spill:
        model = gathered_model(trainer.model, rank, run.spill)
    extends = objective.can_extend and job.checkpoint.final_state and kept_step == settings.steps
    if all(rank.gather(extends)):  # a checkpoint has the adapters apart from their matrices
        state = adapters | gathered(trainer.optimizer.state())
    if model is None or not rank.leads:
        return
    tokens = [row.get("tokens", settings.batch_tokens) for row in log]
    with replacing_folder(Path(job.model_out)) as new:
        as_planned = kept_step == job.train.steps and job.train.epochs == "none"
        trained_tokens = None if as_planned else sum(tokens[:kept_step])
        if shape.lora_rank:
            changes = {name.removeprefix("model."): x for name, x in adapters.items()}
            base = Path(job.post.previous if job.post else job.base)
            save_changes(shape, changes, base, tokenizer.hash, new, trained_tokens)
        else:
            save_model(model, tokenizer.hash, new, trained_tokens)
        tokenizer.save(new)
        own = objective.results(finished, model, new)
        if state:
            record = {"version": VERSION, "optimizer": trainer.optimizer.outline()}
            save_weights(state, new / OPTIMIZER_FILE, {"lmkiln": json.dumps(record)})

    plans = run.plans_used()
    seconds = [n / row["tokens_per_second"] for n, row in zip(tokens, log, strict=True)]
    first = plans[-1]["from_step"]  # the speed is that of the last machine
    first += WARM_UP_STEPS * (len(log) > first + WARM_UP_STEPS)
    speed = sum(tokens[first:]) / sum(seconds[first:])
    metrics = {
        "val_loss": val_loss,
        **finished.scores,
        **(job.post.counts if job.post else {}),
        **own,
        "tokens": sum(tokens),
        "kept_step": kept_step,
        "tokens_per_second": round(speed),
        "seconds": round(sum(seconds)),
        "hardware": f"{plans[-1]['nodes'] * plans[-1]['processes']} x {plans[-1]['machine']}",
        "peak_memory_gb": round(peak_memory / 2**30, 3),
        "resumed_from_step": run.first_step,
        "skipped_steps": sum("skipped" in row for row in log),
    }
    if job.plugins:  # so that `lmkiln runs` tells two versions of one file apart
        metrics["code"] = digest(sorted({plugin.digest for plugin in job.plugins.values()}))[:6]
    _write_record(Path(job.train_out), log, plans, metrics)

    ceiling = job.matmul_ceiling * job.nodes.count if len(log) > run.first_step else 0
    used = speed * mean_flops(model.shape, settings.candidates(model.shape))
    share = f", {used / ceiling:.0%} of the matmul ceiling" if ceiling else ""
    detail(f"Trained to validation loss {val_loss:.4f} at {speed:,.0f} tokens/s{share}.")
    said = str(own["verdict"])
    (detail if is_sound(said) else warn)(f"Verdict: {verdict_for_run(said, None)}")


def write_untrained(
    base: Path, model: ModelConfig, model_out: Path, train_out: Path, val_shards: Path | None = None
) -> None:
    """Write the results of a run of no steps: the starting model, at the recipe's context."""
    tokenizer, shape = load_tokenizer(base), read_shape(base)
    with replacing_folder(model_out) as new:
        shape = model.shape(tokenizer.vocab_size, tokenizer.end_of_text, shape)
        save_changes(shape, {}, base, tokenizer.hash, new)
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


def _keep_weights(run: Checkpoints, validation: Validation) -> FinishedRun:
    """Leave the weights of `train.keep` in the model.

    The best on the validation subset are kept only if they also beat the last on all of the data.
    """
    trainer, curve = run.trainer, validation_curve(run.log, validation.steps.start)
    last, best = (
        FinishedRun(run.log, curve, len(run.log), run.log[-1]["val_loss"]),
        best_step(curve),
    )
    if trainer.settings.keep == "last" or best == last.kept_step:
        return last
    trainer.model.set_step(last.kept_step, validation.steps.stop)
    latest = gather(weights := model_state(trainer.model), run.rank, run.spill)
    scatter(run.best, weights, run.rank)
    if (loss := validation.loss(best, whole=True)) < last.val_loss:
        return FinishedRun(run.log, curve, best, loss)
    scatter(latest, model_state(trainer.model), run.rank)
    return last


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


def checkpoint_from(job: Job, model_folder: Path, train_folder: Path, *, with_state: bool) -> None:
    """Write a finished run's outputs into the job's run folder, as a checkpoint."""
    log = read_log(train_folder / LOG)
    record = {"log": log, "plans": json.loads((train_folder / "plans.json").read_bytes())["plans"]}
    tokenizer = load_tokenizer(Path(job.tokenizer))
    model = build_model(job.shape(tokenizer), job.train.seed)
    if not model.shape.lora_rank:  # its matrices are the base's, and its adapters are in the state
        load_into(model, model_folder, tokenizer.hash)
    tensors = model_state(model)
    if with_state:
        with safe_open(path := model_folder / OPTIMIZER_FILE, "pt") as file:
            record |= json.loads(file.metadata()["lmkiln"])
        if record.pop("version") > VERSION:
            raise LmkilnError(f"A newer lmkiln wrote the run's {OPTIMIZER_FILE}. Upgrade lmkiln.")
        tensors |= load_weights(path)
    else:
        record["weights_only"] = True
    save(Snapshot(len(log), tensors, record), Path(job.run_folder), job.checkpoint.keep)
