"""How far a run has got, from the files that it keeps beside its checkpoints."""

import json
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.console import duration

LOG = "log.jsonl"
OUTLINE = "model"  # a folder with the model's config and tokenizer, for opening a checkpoint
SAVE_NOW = "save-now"  # a request for a checkpoint, which the run removes when it takes one
RECENT_STEPS = 50


@dataclass(frozen=True)
class Progress:
    step: int
    steps: int
    loss: float | None
    val_loss: float | None
    seconds_left: float
    at: float  # when this was true, in seconds since 1970

    def __str__(self) -> str:
        losses = {"loss": self.loss, "val": self.val_loss}
        shown = (f"{name} {loss:.3f}" for name, loss in losses.items() if loss is not None)
        where = f"step {self.step:,} of {self.steps:,}"
        return ", ".join((where, *shown, f"{duration(self.seconds_left)} left"))


def read_log(path: Path) -> list[dict[str, Any]]:
    """Read a log that may be absent, or being written."""
    with suppress(FileNotFoundError):
        lines = path.read_bytes().split(b"\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith(b"{") and line.endswith(b"}")]
    return []


def read_progress(run: Path, steps: int, batch_tokens: int) -> Progress | None:
    """Return None before the first step."""
    if not (log := read_log(run / LOG)):
        return None
    recent = log[-RECENT_STEPS:]
    each = statistics.median(x.get("tokens", batch_tokens) / x["tokens_per_second"] for x in recent)
    return Progress(
        step=len(log),
        steps=steps,
        loss=log[-1]["loss"],
        val_loss=next((row["val_loss"] for row in reversed(log) if "val_loss" in row), None),
        seconds_left=(steps - len(log)) * each,
        at=time.time(),
    )
