"""The page of `lmkiln compare`: curves overlaid, what differs, and the samples side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.console import count
from lmkiln.files import write_text
from lmkiln.report.curves import widen
from lmkiln.report.page import TEMPLATES, data_url, new_axes, render
from lmkiln.report.summary import headline

PLOTS = {  # each one's stage, and kind of curve
    "Held-out reward": ("grpo", "val_reward"),
    "Loss on held-out preferences": ("dpo", "val_loss"),
    "Loss on held-out replies": ("chat", "val_loss"),
    "Validation loss": ("train", "val_loss"),
    "Training loss": ("train", "loss"),
}
COLOURS = (
    *("#2563eb", "#dc2626", "#16a34a", "#d97706", "#9333ea"),
    *("#0891b2", "#db2777", "#65a30d", "#78350f", "#374151"),
)
DASHES = ("solid", "dashed", "dotted")  # for runs beyond the colours


@dataclass(frozen=True)
class Compared:
    name: str
    note: str
    differs: Mapping[str, Any]  # the same keys in every run
    metrics: Mapping[str, Any]
    verdicts: Mapping[str, str]
    curves: Mapping[str, Mapping[str, Sequence[tuple[int, float]]]]  # by stage and kind
    samples: Sequence[Mapping[str, str]]


def write_comparison(
    runs: Sequence[Compared],
    findings: Sequence[tuple[str, str]],
    tables: Sequence[tuple[str, Sequence[Sequence[str]]]],
    out: Path,
) -> None:
    """A finding is a paragraph and any command. A table is a caption, and rows under a header."""
    styles = {
        run.name: (DASHES[n // len(COLOURS) % len(DASHES)], COLOURS[n % len(COLOURS)])
        for n, run in enumerate(runs)
    }

    def overlaid(label: str, stage: str, kind: str) -> str:
        axes = new_axes("tokens", label)
        for run in runs:
            curve = dict(run.curves.get(stage, {}).get(kind, ()))
            dashes, colour = styles[run.name]
            axes.plot(curve.keys(), curve.values(), color=colour, linestyle=dashes, label=run.name)
        axes.xaxis.set_major_formatter(lambda tokens, _: count(tokens))
        if kind != "val_reward":
            widen(axes)
        if len(runs) <= len(COLOURS):
            axes.legend(frameon=False, fontsize="small")
        return data_url(axes)

    page = render(
        TEMPLATES / "comparison.html.jinja",
        headline=headline,
        runs=runs,
        styles=styles,
        findings=findings,
        tables=tables,
        scored=dict.fromkeys(key for run in runs for key in headline(run.metrics)),
        plots={
            title: overlaid(title.lower(), stage, kind)
            for title, (stage, kind) in PLOTS.items()
            if any(stage in run.curves for run in runs)
        },
        samples=[
            [(run, run.samples[n]) for run in runs if n < len(run.samples)]
            for n in range(max(len(run.samples) for run in runs))
        ],
    )
    write_text(out, page)
