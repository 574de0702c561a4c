"""The description of the data as rows of text, which `lmkiln data` and the report both show."""

from collections.abc import Mapping
from typing import Any

from lmkiln.console import printable, size

SPLITS = {"train": "training", "val": "validation"}


def title_of(name: str, source: Mapping[str, Any]) -> str:
    return visible(f"{name}: {source['source']}" if name else source["source"])


def rows_of(source: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [
        (label, f"{source[split]['documents']:,} documents, {source[split]['tokens']:,} tokens")
        for split, label in SPLITS.items()
        if split in source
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
        rows.append(("in reading", f"{what}: {item['count']:,}{place}"))
    return [(label, visible(text)) for label, text in rows]


def visible(text: str) -> str:
    """Escape line ends and tabs too, so that some text takes one line."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
