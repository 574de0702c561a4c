"""The few figures of a run that go into git, so that a clone has them without DVC's cache."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.evaluation.config import HELD_OUT
from lmkiln.files import write_bytes, write_versioned

VERSION = 1
MAIN_METRICS = ("centred_mean", "acc_norm", "acc", "loss")  # a task gives the first that it has


def headline(scores: Mapping[str, Any]) -> dict[str, float]:
    """Return the validation scores, and one figure for each task."""
    figures = {key: scores[key] for key in ("val_loss", "val_bpb", "chat_loss") if key in scores}
    if HELD_OUT in (chat := scores.get("chat", {})):
        figures["chat_loss"] = chat[HELD_OUT]["loss"]
    tasks = {name: own for name, own in scores.items() if isinstance(own, dict) and "count" in own}
    for name, own in tasks.items():
        key = next(key for key in MAIN_METRICS if key in own)
        figures[f"{name}_{key}"] = own[key]
    return {key: round(value, 4) for key, value in figures.items()}


def write_summary(train: Path, scores: Path, out: Path) -> None:
    write_versioned(out / "metrics.json", VERSION, headline(json.loads(scores.read_bytes())))
    write_bytes(out / "loss.csv", (train / "loss.csv").read_bytes())
