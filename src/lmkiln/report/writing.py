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
) -> None:
    log = [json.loads(line) for line in (train / "log.jsonl").read_text().splitlines()]
    plans = _read(train / "plans.json")["plans"]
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
        scores=_read(scores),
        samples=_read(samples),
        segments=zip(plans, [plan["from_step"] for plan in plans[1:]] + [len(log)], strict=True),
        plots={
            "Loss": _plot(log, "loss", "loss"),
            "Throughput": _plot(log, "tokens_per_second", "tokens/s"),
        },
        hashes={
            "weights": sha256(model / "model.safetensors"),
            "tokenizer": _read(model / "config.json")["tokenizer"],
        },
        command=reproducing_command(recipe),
    )
    write_text(out, page)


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
