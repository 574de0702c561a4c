"""Short summaries: of a run's scores, which go into git, and of its data."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.console import plural, printable, size
from lmkiln.data.corpus.tally import listed
from lmkiln.evaluation.config import COMPARED, HEADLINES, HELD_OUT, MAIN_METRICS, START
from lmkiln.files import write_bytes, write_versioned

VERSION = 1
SPLITS = {"train": "training", "val": "validation"}


def headline(scores: Mapping[str, Any]) -> dict[str, float]:
    """Return the validation scores, and one figure for each task."""
    figures = {key: scores[key] for key in ("val_loss", "val_bpb") if key in scores}
    for stage, metric in HEADLINES.items():  # a run's record has them even without its scores
        if (
            value := scores.get(stage, {})
            .get(HELD_OUT, {})
            .get(metric, scores.get(f"{stage}_{metric}"))
        ) is not None:
            figures[f"{stage}_{metric}"] = value
    tasks = {name: own for name, own in scores.items() if isinstance(own, dict) and "count" in own}
    for name, own in ((name, own) for name, own in tasks.items() if " " not in name):
        key = next(key for key in MAIN_METRICS if key in own)
        figures[f"{name}_{key}"] = own[key]
    return {key: round(value, 4) for key, value in figures.items()}


def write_summary(train: Path, scores: Path, out: Path) -> None:
    table = (scored := json.loads(scores.read_bytes())).get(COMPARED, {})
    rounded = {label: {k: round(x, 4) for k, x in row.items()} for label, row in table.items()}
    write_versioned(
        out / "metrics.json", VERSION, headline(scored) | ({COMPARED: rounded} if table else {})
    )
    write_bytes(out / "loss.csv", (train / "loss.csv").read_bytes())


def before_and_after(scores: Mapping[str, Any]) -> list[list[str]]:
    """Return a header and rows, with a column for each of the run's models; or nothing."""
    table = scores.get(COMPARED, {})
    models = list(dict.fromkeys(model for row in table.values() for model in row))
    header = ["", *(name if name == START else f"after {name}" for name in models)]
    rows = [
        [label, *(_figure(label, row[name]) for name in models)] for label, row in table.items()
    ]
    return [header, *rows] if rows else []


def _figure(label: str, value: float) -> str:
    if label.endswith("perplexity"):
        return f"{value:,.2f}" if value < 1e9 else f"{value:.2e}"
    return f"{value:.2f}" if label.endswith("F1") else f"{value:.1%}"


def replies_of(sample: Mapping[str, str]) -> list[tuple[str, str]]:
    """Label what a question has beside it: its reference, and the replies before and after."""
    labels = {"reference": "Reference", "before": "Before", "text": "After"}
    return [(label, sample[key]) for key, label in labels.items() if key in sample]


def title_of(name: str, source: Mapping[str, Any]) -> str:
    return visible(f"{name}: {source['source']}" if name else source["source"])


def rows_of(source: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [
        (label, f"{plural(own['documents'], 'document')}, {plural(own['tokens'], 'token')}")
        for split, label in SPLITS.items()
        if (own := source.get(split))
    ]
    lengths = source.get("train", source["val"])["lengths"].items()
    rows.append(("lengths", ", ".join(f"{name} {n:,}" for name, n in lengths) + " tokens"))
    rows.append(("bytes a token", f"{source['bytes_per_token']:.2f}, in validation"))
    for why, item in source["dropped"].items():
        amount = f"{item['documents']:,} ({size(item['bytes'])})"
        rows.append(("dropped", f'{amount} {why}, the first "{item["first"][:60]}"'))
    if not source["dropped"]:
        rows.append(("dropped", "nothing, in cleaning"))
    if source["rewritten"]:
        rows.append(("rewritten", f"{source['rewritten']:,} by the filter"))
    for what, item in source["notes"].items():
        place = f", the first at {item['first']}" if item["first"] else ""
        which = listed(item["names"], item["count"]) if item.get("names") else None
        rows.append(("in reading", f"{what}: " + (which or f"{item['count']:,}{place}")))
    return [(label, visible(text)) for label, text in rows]


def visible(text: str) -> str:
    """Escape line ends and tabs too, so that some text takes one line."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
