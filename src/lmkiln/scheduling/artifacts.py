"""What the UI shows of a stage's outputs."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect.artifacts import create_markdown_artifact

from lmkiln.console import printable, warn
from lmkiln.hardware.plan import Plan
from lmkiln.pipeline import paths


def as_text(text: str) -> str:
    """Markdown that shows the text as it is: no run of backticks in it can close the fence."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{printable(text)}\n{fence}\n"


def _plans(content: Any) -> str:
    lines = []
    for stint in content["plans"]:
        lines.append(f"From step {stint['from_step']:,}, on {stint['machine']}:")
        for trial in stint["trials"]:
            speed = (
                f", {trial['tokens_per_second']:,.0f} tokens/s"
                if trial["tokens_per_second"]
                else ""
            )
            lines.append(f"  {trial['verdict']}: {Plan(**trial['plan'])}{speed}")
    return as_text("\n".join(lines))


def _metrics(content: Any) -> str:
    return as_text(json.dumps({k: v for k, v in content.items() if k != "version"}, indent=2))


def _samples(content: Any) -> str:
    return "\n".join(as_text(sample["prompt"] + sample["text"]) for sample in content)


SHOWN: dict[str, list[tuple[str, Path, Callable[[Any], str]]]] = {
    "train": [
        ("hardware-plan", paths.TRAIN / "plans.json", _plans),
        ("training-metrics", paths.TRAIN / "metrics.json", _metrics),
    ],
    "evaluate": [("metrics", paths.EVAL_METRICS, _metrics)],
    "sample": [("samples", paths.SAMPLES, _samples)],
}


def publish(stage: str, root: Path) -> None:
    try:
        for key, path, markdown in SHOWN.get(stage, []):
            create_markdown_artifact(markdown(json.loads((root / path).read_bytes())), key=key)
    except Exception as error:  # the server may be down, and the run must go on
        warn(f"The outputs of {stage} are not shown in the UI ({type(error).__name__}: {error}).")
