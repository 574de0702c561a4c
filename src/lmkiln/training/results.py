"""What a finished run leaves: the model, and the record of how it was trained."""

import json
import statistics
from pathlib import Path
from typing import NotRequired, TypedDict

from lmkiln.console import say
from lmkiln.data.tokenizer import Tokenizer
from lmkiln.files import replacing_folder, write_text, write_versioned
from lmkiln.hardware.memory import process_peak_bytes
from lmkiln.model.store import save_model
from lmkiln.training.job import Job
from lmkiln.training.step import Trainer

VERSION = 1
WARM_UP_STEPS = 2  # they hold compilation and first allocations
CURVE_POINTS = 1000


class LogRow(TypedDict):
    step: int  # counted from 1
    loss: float
    lr: float
    grad_norm: float
    tokens_per_second: float
    val_loss: NotRequired[float]


def write_results(job: Job, trainer: Trainer, tokenizer: Tokenizer, log: list[LogRow]) -> None:
    peak_memory = process_peak_bytes(trainer.rank.device)
    with replacing_folder(Path(job.model_out)) as new:
        save_model(trainer.model, tokenizer.hash, new)
        tokenizer.save(new)

    speed = statistics.harmonic_mean(row["tokens_per_second"] for row in log[WARM_UP_STEPS:] or log)
    metrics = {
        "val_loss": log[-1]["val_loss"],
        "tokens_per_second": round(speed),
        "peak_memory_gb": round(peak_memory / 2**30, 3),
        "resumed_from_step": 0,
    }
    plans = [{"from_step": 0, "machine": job.machine, **trainer.plan.model_dump()}]
    folder = Path(job.train_out)
    write_text(folder / "log.jsonl", "".join(json.dumps(row) + "\n" for row in log))
    write_text(folder / "loss.csv", _curve(log))
    write_versioned(folder / "plans.json", VERSION, {"plans": plans})
    write_versioned(folder / "metrics.json", VERSION, metrics)

    flops = speed * trainer.model.shape.flops_per_token
    share = (
        f", {flops / job.matmul_ceiling:.0%} of the matmul ceiling" if job.matmul_ceiling else ""
    )
    say(f"Trained to validation loss {metrics['val_loss']:.4f} at {speed:,.0f} tokens/s{share}.")


def _curve(log: list[LogRow]) -> str:
    """The loss for `dvc plots`, which reads no JSON Lines. Long runs are averaged in spans."""
    span = -(-len(log) // CURVE_POINTS)
    spans = (log[start : start + span] for start in range(0, len(log), span))
    return "step,loss\n" + "".join(
        f"{rows[-1]['step']},{statistics.fmean(row['loss'] for row in rows):.5f}\n"
        for rows in spans
    )
