"""The part of a model card that tells how the model was made, and how it scores."""

import json
from collections.abc import Mapping
from typing import Any

from lmkiln.console import fenced
from lmkiln.report.reproducing import reproducing_command
from lmkiln.report.writing import score_rows

UNKNOWN = """
## How it was made

Its data, recipe and scores are not known: it was not published from the workspace that made it.
"""


def provenance(recipe: Mapping[str, Any], scores: Mapping[str, Any]) -> str:
    """Return a model card's sections, in Markdown. The user's values go in code fences."""
    sources = [f"text: {x['source']}" for x in recipe["data"].get("mix") or [recipe["data"]]]
    data = [
        *([f"starting model: {init}"] if (init := recipe["model"]["init"]) != "scratch" else []),
        *(sources if recipe["train"]["tokens"] else []),
        *([f"conversations: {recipe['chat']['source']}"] if "chat" in recipe else []),
    ]
    names = [name for name in ("data", "tokenizer", "model", "train", "chat") if name in recipe]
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
