"""One HTML file that tells of a run, and needs no network."""

import json
import shlex
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import jinja2

from lmkiln.config import is_plugin
from lmkiln.console import count, duration, printable, size
from lmkiln.data.config import DataConfig, TokenizerConfig
from lmkiln.files import sha256, write_text
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import read_shape
from lmkiln.report.data import rows_of, title_of, visible
from lmkiln.report.figures import BLUE, RED, data_url, new_axes
from lmkiln.report.page import PAGE
from lmkiln.training.config import TrainConfig
from lmkiln.training.history import LogRow, validation_curve

POINTS = 500

Row = Mapping[str, Any]


def write_report(
    recipe: Mapping[str, Row],
    model: Path,
    train: Path,
    scores: Path,
    samples: Path,
    out: Path,
    description: Path | None = None,
    chat: Path | None = None,
) -> None:
    log, scored, mixed = _log(train), _read(scores), "mix" in recipe["data"]
    tuned = None
    if chat and "chat" in recipe:
        tuned = {
            "training": _read(chat / "metrics.json"),
            "scores": score_rows(scored.pop("chat", {}), mixed=mixed),
            "plot": _plot(_log(chat), "loss", "loss on replies"),
            "segments": _segments(chat),
        }
    curves = {"Loss": ("loss", "loss"), "Throughput": ("tokens_per_second", "tokens/s")}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(count=count, duration=duration, size=size, printable=printable)
    environment.filters.update(plan=_plan, rows=rows_of, visible=visible)
    described = _read(description) if description and description.exists() else {}
    page = environment.from_string(PAGE).render(
        recipe=recipe,
        text=", ".join(x["source"] for x in recipe["data"].get("mix") or [recipe["data"]]),
        data={title_of(*item): item[1] for item in described.get("sources", {}).items()},
        shape=read_shape(model),
        training=_read(train / "metrics.json"),
        scores=scored,
        score_rows=score_rows(scored, mixed=mixed),
        chat=tuned,
        samples=_read(samples),
        segments=_segments(train),
        plots={title: _plot(log, *curve) for title, curve in curves.items() if log},
        hashes={
            "weights": sha256(model / "model.safetensors"),
            "tokenizer": _read(model / "config.json")["tokenizer"],
        },
        command=reproducing_command(recipe),
    )
    write_text(out, page)


def score_rows(scores: Row, *, mixed: bool) -> list[tuple[str, str, float, float | None, int]]:
    """List a model's scores as task, metric, value, standard error and count."""
    tasks = {name: own for name, own in scores.items() if isinstance(own, dict)}
    texts = {"validation": scores} | (tasks.pop("sources", {}) if mixed else {}) if scores else {}
    rows: list[tuple[str, str, float, float | None, int]] = [
        (name, key, own[key], None, own["val_tokens"])
        for name, own in texts.items()
        for key in ("val_loss", "val_bpb")
    ]
    return rows + [
        (name, key, value, own.get(f"{key}_stderr"), own["count"])
        for name, own in tasks.items()
        for key, value in own.items()
        if key != "count" and not key.endswith("_stderr")
    ]


def _log(train: Path) -> list[Row]:
    return [json.loads(line) for line in (train / "log.jsonl").read_text().splitlines()]


def _segments(train: Path) -> list[tuple[Row, int]]:
    """Return each plan that a run used, with its last step."""
    plans = _read(train / "plans.json")["plans"]
    return list(zip(plans, [x["from_step"] for x in plans[1:]] + [len(_log(train))], strict=False))


def _plan(row: Row) -> Plan:
    """Return the plan in a record. An older record lacks the newer keys."""
    return Plan(**{key: row[key] for key in Plan.model_fields if key in row})


def reproducing_command(recipe: Mapping[str, Row]) -> str:
    """Return a command that sets every key, so that it outlasts a change of defaults."""
    # A recipe leaves out a later key at its old value, where `lmkiln init` writes another.
    old = {"data": DataConfig(), "tokenizer": TokenizerConfig(), "train": TrainConfig()}
    recipe = {
        name: (old[name].model_dump() if name in old else {}) | dict(section)
        for name, section in recipe.items()
    }
    sections = (
        " ".join(shlex.quote(f"{name}.{key}={_yaml(value)}") for key, value in section.items())
        for name, section in recipe.items()
    )
    parts = [*recipe.values(), *recipe["data"]["mix"]]
    values = (value for section in parts for value in section.values())
    files = sorted({value.partition(":")[0] for value in values if is_plugin(value)})
    first = f"# Copy in {', '.join(files)}, with what they import.\n" if files else ""
    settings = " \\\n  ".join(sections)
    return f"lmkiln init again && cd again\n{first}lmkiln set {settings}\nlmkiln run"


def _yaml(value: object) -> str:
    is_word = isinstance(value, str) and value.isalpha()
    if is_word and str(value).lower() not in ("true", "false", "null"):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _plot(log: Sequence[Row], key: str, label: str) -> str:
    """Plot a curve as a data URL. Long runs are averaged in spans."""
    rows = [row for row in log if "skipped" not in row]
    span = len(rows) // POINTS + 1
    spans = [rows[start : start + span] for start in range(0, len(rows), span)]
    means = [statistics.fmean(row[key] for row in part) for part in spans]
    axes = new_axes("step", label)
    axes.plot([part[-1]["step"] for part in spans], means, BLUE, linewidth=1, label="training")
    if key == "loss":
        validated = validation_curve(cast(list[LogRow], log)).items()
        axes.plot(*zip(*validated, strict=True), "o", color=RED, markersize=4, label="validation")
        axes.legend(frameon=False)
    else:
        axes.set_ylim(0, 1.1 * max(means, default=1))
    return data_url(axes)
