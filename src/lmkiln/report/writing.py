"""The report's HTML page about a run, and the model card's Markdown."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from lmkiln.console import fenced
from lmkiln.data.config import ConversationsConfig, PreferencesConfig, PromptsConfig
from lmkiln.evaluation.config import JUDGED
from lmkiln.files import sha256, write_text
from lmkiln.hardware.plan import Plan
from lmkiln.model.shape import read_shape, tuned_folders
from lmkiln.report.curves import loss_plot, norm_plots, speed_plot, tuning_plot
from lmkiln.report.page import TEMPLATES, render
from lmkiln.report.reproducing import reproducing_command, without_paths
from lmkiln.report.summary import before_and_after, replies_of, rows_of, title_of, visible
from lmkiln.training.history import LogRow, worst_spikes
from lmkiln.training.verdict import stage_verdicts

Row = Mapping[str, Any]
NOUNS = {x.section: x.noun for x in (ConversationsConfig, PreferencesConfig, PromptsConfig)}
UNKNOWN = """
## How it was made

Its data, recipe and scores are not known: it was not published from the workspace that made it.
"""


def write_report(
    recipe: Mapping[str, Row],
    model: Path,
    train: Path,
    scores: Path,
    samples: Path,
    out: Path,
    description: Path | None = None,
    chat: Path | None = None,
    name: str | None = None,
) -> None:
    log, scored, mixed = _log(train), _read(scores), "mix" in recipe["data"]
    stages, launches = {"train": _read(train / "metrics.json")}, _read(train / "plans.json")
    plans, tuned, plots = launches["plans"], {}, {}
    for stage, folder in tuned_folders(chat).items():
        stages[stage] = _read(folder / "metrics.json")
        plans = plans + _read(folder / "plans.json")["plans"]
        tuned[stage] = {
            "training": stages[stage],
            "scores": score_rows(scored.pop(stage, {}), mixed=mixed),
            "plot": tuning_plot(_log(folder)),
            "norms": norm_plots(_log(folder)),
            "segments": _segments(folder),
        }
    if log:
        is_new = recipe["model"]["init"] == "scratch"
        plots = {"Loss": loss_plot(log, from_scratch=is_new), "Throughput": speed_plot(log)}
    distinct = {_plan(plan) for plan in plans}
    pins = distinct.pop().model_dump() if len(distinct) == 1 else None
    described = _read(description) if description and description.exists() else {}
    page = render(
        TEMPLATES / "report.html.jinja",
        plan=_plan,
        rows_of=rows_of,
        visible=visible,
        without_paths=without_paths,
        name=name,
        date=launches.get("finished", "")[:16].replace("T", " "),
        recipe=recipe,
        text=", ".join(x["source"] for x in recipe["data"].get("mix") or [recipe["data"]]),
        data=_data(described, recipe["data"]),
        shape=read_shape(model),
        training=stages["train"],
        verdicts=stage_verdicts(stages, scored.get(JUDGED, {}), name),
        compared=before_and_after(scored),
        replies_of=replies_of,
        spikes=worst_spikes(cast(list[LogRow], log)),
        norms=norm_plots(log),
        scores=scored,
        score_rows=score_rows(scored, mixed=mixed),
        tuned=tuned,
        samples=_read(samples),
        segments=_segments(train),
        plots=plots,
        hashes={
            "weights": sha256(model / "model.safetensors"),
            "tokenizer": _read(model / "config.json")["tokenizer"],
        },
        command=reproducing_command(recipe, pins),
        pinned=bool(pins),
    )
    write_text(out, page)


def _data(described: Row, data: Row) -> dict[str, Row]:
    """Describe each source under the name that the recipe gives it, and name none of its files."""
    sources = {x.get("name", ""): x["source"] for x in data.get("mix") or [data]}
    shown = {}
    for name, own in described.get("sources", {}).items():
        notes = {what: item | {"first": None, "names": []} for what, item in own["notes"].items()}
        source = own | {"source": sources.get(name, data.get("val_source")), "notes": notes}
        shown[title_of(name, source)] = source
    return shown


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
        if "count" in own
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


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def provenance(recipe: Mapping[str, Any], scores: Mapping[str, Any]) -> str:
    """Return a model card's sections, in Markdown. The user's values go in code fences."""
    sources = [f"text: {x['source']}" for x in recipe["data"].get("mix") or [recipe["data"]]]
    data = [
        *([f"starting model: {init}"] if (init := recipe["model"]["init"]) != "scratch" else []),
        *(sources if recipe["train"]["tokens"] else []),
        *(f"{noun}: {recipe[stage]['source']}" for stage, noun in NOUNS.items() if stage in recipe),
    ]
    names = [name for name in ("data", "tokenizer", "model", "train", *NOUNS) if name in recipe]
    sections = (f"{name}: {json.dumps(recipe[name], ensure_ascii=False)}" for name in names)
    rows = (
        f"| {task} | {metric} | {value:.4f} | {f'{error:.4f}' if error else ''} | {count:,} |"
        for task, metric, value, error, count in score_rows(scores, mixed="mix" in recipe["data"])
    )
    header = "| Task | Metric | Value | Standard error | Count |\n|---|---|---|---|---|"
    parts = {
        "Data": fenced("\n".join(data), "text"),
        "Recipe": fenced("\n".join(sections), "yaml"),
        "Scores": "\n".join((header, *rows)),
        "How to reproduce it": fenced(reproducing_command(recipe), "sh"),
    }
    return "".join(f"\n## {title}\n\n{text}\n" for title, text in parts.items())
