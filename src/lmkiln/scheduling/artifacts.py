"""What the UI shows of a stage's outputs."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect.artifacts import create_image_artifact, create_markdown_artifact

from lmkiln.checkpoint.progress import LOG, read_log
from lmkiln.console import duration, warn
from lmkiln.hardware.plan import Plan
from lmkiln.report.curves import loss_plot, tuning_plot
from lmkiln.report.summary import before_and_after
from lmkiln.report.writing import score_rows
from lmkiln.scheduling.text import as_prose, as_table, as_text, escaped
from lmkiln.training.verdict import verdict_for_run
from lmkiln.workspace import paths
from lmkiln.workspace.graph import read_graph


def _plans(content: Any) -> str:
    parts = []
    for segment in content["plans"]:
        rows = [
            (Plan(**x["plan"]), f"{x['tokens_per_second'] or 0:,.0f}", x["verdict"])
            for x in segment["trials"]
            if x["verdict"] != "skipped"
        ]
        parts.append(f"From step {segment['from_step']:,}, on {escaped(segment['machine'])}:\n")
        parts.append(as_table(("Trial", "Tokens/s", "Verdict"), rows))
    return "\n".join(parts) or "Nothing was trained."


def _training(content: Any) -> str:
    rows = [
        ("Tokens", f"{content.get('tokens', 0):,}"),
        ("Time in steps", duration(content["seconds"])),
        ("Tokens/s", f"{content['tokens_per_second']:,}"),
        ("Hardware", content["hardware"]),
        ("Skipped steps", f"{content['skipped_steps']:,}"),
    ]
    verdict = verdict_for_run(content.get("verdict", ""), None)  # the run has no name yet
    return f"**Verdict:** {as_prose(verdict)}\n\n" * bool(verdict) + as_table(
        ("Training", ""), rows
    )


def scores_of(content: Any) -> str:
    tuned = {f"{x}: ": content.pop(x) for x in paths.TUNED if "val_loss" in content.get(x, {})}
    rows = [
        (f"{model}{task}", metric, f"{value:.4f}" + (f" ± {error:.4f}" if error else ""))
        for model, scores in {"": content, **tuned}.items()
        for task, metric, value, error, _ in score_rows(
            scores, mixed="count" not in scores.get("sources", {})
        )
    ]
    compared = as_table(x[0], x[1:]) + "\n" if (x := before_and_after(content)) else ""
    return compared + as_table(("Task", "Metric", "Value"), rows)


def _samples(content: Any) -> str:
    parts, models = [], [sample.get("model") for sample in content]
    for index, (model, sample) in enumerate(zip(models, content, strict=True)):
        title = f"Tuned model ({escaped(model)})" if model else "Base model"
        parts.append(f"## {title}, sample {models[: index + 1].count(model)}\n")
        labels = {
            "prompt": "Prompt",
            "before": "Reply before tuning",
            "text": "Reply after tuning" if model else "Continuation",
            "reference": "Reference answer",
        }
        parts += [
            f"**{labels[k]}**\n\n{as_text(sample[k])}" for k in labels if sample.get(k) is not None
        ]
    return "\n".join(parts) or "The recipe has no prompts."


SHOWN: dict[Path, tuple[str, Callable[[Any], str]]] = {
    paths.TRAIN / "plans.json": ("hardware-plan", _plans),
    paths.TRAIN / "metrics.json": ("training-metrics", _training),
    paths.EVAL_METRICS: ("metrics", scores_of),
    paths.SAMPLES: ("samples", _samples),
}
CURVES = {folder: f"{stage}-loss" for stage, folder in paths.TUNED.items()}
CURVES[paths.GRPO] = "grpo-reward"


@contextmanager
def tolerating(what: str) -> Iterator[None]:
    """Warn of any failure to show something: the server may be down, and the run must go on."""
    try:
        yield
    except Exception as error:
        warn(f"The UI lacks {what} ({type(error).__name__}: {error}).")


def publish(stage: str, root: Path) -> None:
    with tolerating(f"the outputs of {stage}"):
        for path in map(Path, read_graph(root)[stage].outs):
            if path in SHOWN:
                key, markdown = SHOWN[path]
                create_markdown_artifact(markdown(json.loads((root / path).read_bytes())), key=key)
            elif path == paths.MODEL and (log := read_log(root / paths.TRAIN / LOG)):
                plot = loss_plot(log, from_scratch=False)
                create_image_artifact(plot, key="loss", description="The loss, by step")
            elif path in CURVES and (log := read_log(root / path / LOG)):
                create_image_artifact(tuning_plot(log), key=CURVES[path], description="By step")
