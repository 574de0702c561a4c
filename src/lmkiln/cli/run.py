"""`lmkiln run` and `status`."""

import json
import os
import textwrap
from pathlib import Path

from lmkiln.console import printable, say, table
from lmkiln.pipeline import dvc, paths
from lmkiln.pipeline.params_file import load_params
from lmkiln.pipeline.status import stale_reasons
from lmkiln.pipeline.workspace import find_workspace


def run(stage: str | None) -> int:
    root = find_workspace()
    load_params(root)
    if stage:
        dvc.require_stage(dvc.read_graph(root), stage)
    dvc.allow_missing_git(root)
    code = dvc.repro(root, *([stage] if stage else []))
    if code == 0 and stage is None:
        _summarise(root)
    return code


def _summarise(root: Path) -> None:
    scores = json.loads((root / paths.EVAL_METRICS).read_bytes())
    training = json.loads((root / paths.TRAIN / "metrics.json").read_bytes())
    say(
        f"\nValidation loss {scores['val_loss']:.4f}, {scores['val_bpb']:.4f} bits per byte. "
        f"Trained at {training['tokens_per_second']:,} tokens/s.\n"
    )
    for sample in json.loads((root / paths.SAMPLES).read_bytes())[:1]:
        text = printable(sample["prompt"] + sample["text"])
        say(textwrap.fill(text, 96, initial_indent="    ", subsequent_indent="    ") + "\n")
    files = {
        "model": paths.MODEL,
        "metrics": paths.EVAL_METRICS,
        "samples": paths.SAMPLES,
        "training log": paths.TRAIN / "log.jsonl",
        "hardware plan": paths.PLAN,
    }
    table([(name, os.path.relpath(root / path)) for name, path in files.items()])


def status() -> None:
    root = find_workspace()
    params = load_params(root)
    from lmkiln.hardware.discovery import discover  # imports torch, so only once params are valid

    dvc.allow_missing_git(root)
    reasons = stale_reasons(params, root, discover().fingerprint)
    table(
        [
            (name, f"stale: {'; '.join(why)}" if why else "up to date")
            for name, why in reasons.items()
        ]
    )
