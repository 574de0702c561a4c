"""What the UI shows of a stage's outputs."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect.artifacts import create_markdown_artifact

from lmkiln.console import fenced, warn
from lmkiln.hardware.plan import Plan
from lmkiln.pipeline.workspace import paths
from lmkiln.pipeline.workspace.graph import read_graph


def as_text(text: str) -> str:
    return fenced(text) + "\n"


def _plans(content: Any) -> str:
    lines = []
    for segment in content["plans"]:
        lines.append(f"From step {segment['from_step']:,}, on {segment['machine']}:")
        for trial in segment["trials"]:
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
    return "\n".join(as_text(x["prompt"] + "\n" * ("model" in x) + x["text"]) for x in content)


SHOWN: dict[Path, tuple[str, Callable[[Any], str]]] = {
    paths.TRAIN / "plans.json": ("hardware-plan", _plans),
    paths.TRAIN / "metrics.json": ("training-metrics", _metrics),
    paths.EVAL_METRICS: ("metrics", _metrics),
    paths.SAMPLES: ("samples", _samples),
}


def publish(stage: str, root: Path) -> None:
    try:
        for path in filter(SHOWN.__contains__, map(Path, read_graph(root)[stage].outs)):
            key, markdown = SHOWN[path]
            create_markdown_artifact(markdown(json.loads((root / path).read_bytes())), key=key)
    except Exception as error:  # the server may be down, and the run must go on
        warn(f"The outputs of {stage} are not shown in the UI ({type(error).__name__}: {error}).")
