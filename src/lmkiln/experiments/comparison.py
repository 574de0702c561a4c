"""Set runs of the journal side by side."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmkiln.checkpoint.progress import LOG, read_log
from lmkiln.console import warn
from lmkiln.data.config import WEIGHT_KEYS
from lmkiln.errors import LmkilnError
from lmkiln.experiments.journal import Run, fetch_output
from lmkiln.files import digest
from lmkiln.pipeline.workspace import paths
from lmkiln.report.comparison import Compared, write_comparison


def differences(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return each run's values for the keys in which they differ."""
    values = [_by_source(run.params) | {"code": run.metrics.get("code", "-")} for run in runs]
    keys = dict.fromkeys(key for own in values for key in own)
    differing = [key for key in keys if any(own.get(key) != values[0].get(key) for own in values)]
    return [{key: own.get(key, "-") for key in differing} for own in values]


def _by_source(params: dict[str, Any]) -> dict[str, Any]:
    """Give each key of a mixture's sources a name of its own, as `lmkiln set` takes it."""
    mix = params.get("data.mix", [])
    own = {f"data.mix.{x['name']}.{key}": x[key] for x in mix for key in ("source", *WEIGHT_KEYS)}
    rest = [{key: x[key] for key in x.keys() - set(WEIGHT_KEYS)} for x in mix]
    return params | {"data.mix": digest(rest)[:6] if mix else "-"} | own


def conclusion(runs: Sequence[Run]) -> str:
    """Name the best run, if there are several with scores."""
    if len(scored := [run for run in runs if "val_bpb" in run.metrics]) < 2:
        return ""
    best = min(scored, key=lambda run: run.metrics["val_bpb"])
    said = f"The fewest bits per byte: {best.name}."
    if len({run.metrics["val_bytes"] for run in scored}) > 1:
        return f"{said} The runs were not all validated on the same text."
    if len({run.metrics["val_tokens"] for run in scored}) > 1:
        return f"{said} Their tokenizers differ, so their losses cannot be compared."
    return said


def compare(root: Path, runs: Sequence[Run], out: Path) -> None:
    compared = []
    for run, differs in zip(runs, differences(runs), strict=True):
        with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
            log, samples = Path(folder, "log"), Path(folder, "samples")
            try:
                fetch_output(root, run, paths.TRAIN / LOG, log)
                if "val_bpb" in run.metrics:  # or else it stopped at an earlier stage
                    fetch_output(root, run, paths.SAMPLES, samples)
            except LmkilnError as error:
                warn(f"{error} The page goes without it.")
            texts = json.loads(samples.read_bytes()) if samples.exists() else []
            batch = run.params["train.batch_tokens"]
            compared.append(
                Compared(run.name, run.note, differs, run.metrics, batch, read_log(log), texts)
            )
    write_comparison(compared, conclusion(runs), out)
