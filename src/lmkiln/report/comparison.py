"""The page of `lmkiln compare`: curves overlaid, what differs, and the samples side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.console import count
from lmkiln.files import write_text
from lmkiln.report.curves import widen
from lmkiln.report.figures import data_url, new_axes
from lmkiln.report.page import HEAD, template
from lmkiln.report.summary import headline

PLOTS = {  # each one's stage, and kind of curve
    "Loss on held-out replies": ("chat", "val_loss"),
    "Validation loss": ("train", "val_loss"),
    "Training loss": ("train", "loss"),
}
COLOURS = (
    *("#2563eb", "#dc2626", "#16a34a", "#d97706", "#9333ea"),
    *("#0891b2", "#db2777", "#65a30d", "#78350f", "#374151"),
)
DASHES = ("solid", "dashed", "dotted")  # for runs beyond the colours

PAGE = (
    HEAD
    + """{% macro label(run) -%}
<b style="border-bottom: 3px {{ styles[run.name] | join(' ') }}; white-space: nowrap">
{{- run.name }}</b>
{%- endmacro -%}
<style>
  .beside { display: grid; gap: 0 1rem;
            grid-template-columns: repeat(auto-fit, minmax(15rem, 1fr)) }
</style>
<title>lmkiln: {{ runs | length }} runs compared</title>
<h1>{{ runs | length }} runs compared</h1>
<p>{{ conclusion }}</p>
{% for title, picture in plots.items() %}<img alt="{{ title }}" src="{{ picture }}">{% endfor %}

<h2>What differs</h2>
<table>
<tr><th>Run{% for key in runs[0].differs %}<th>{{ key }}{% endfor %}
{% for key in scored %}<th>{{ key }}{% endfor %}<th>Tokens/s<th>Time<th>Note
{% for run in runs -%}
<tr><td>{{ label(run) }}{% for value in run.differs.values() %}<td>{{ value | string | printable }}
{% endfor %}{% for key in scored %}<td>{{ (run.metrics | headline).get(key, "") }}
{% endfor %}<td>{{ run.metrics.tokens_per_second | count }}<td>{{ run.metrics.seconds | duration }}
<td>{{ run.note | printable }}
{% endfor -%}
</table>
{% for run in runs if run.verdicts -%}
<p class="verdict{{ " sound" if run.verdicts.values() | map("is_sound") | min }}">
{{- label(run) }}: {{ run.verdicts | told }}</p>
{% endfor %}
<h2>Samples</h2>
{% for row in samples -%}
<div class="beside">
{% for run, sample in row -%}
<p class="sample">{{ label(run) }}
<b>{{ sample.prompt | printable }}</b>{{ "\\n" if "model" in sample }}
{{- sample.text | printable }}</p>
{% endfor -%}
</div>
{% else -%}
<p>These runs have none.</p>
{% endfor -%}
</html>
"""
)


@dataclass(frozen=True)
class Compared:
    name: str
    note: str
    differs: Mapping[str, Any]  # the same keys in every run
    metrics: Mapping[str, Any]
    verdicts: Mapping[str, str]
    curves: Mapping[str, Mapping[str, Sequence[tuple[int, float]]]]  # by stage and kind
    samples: Sequence[Mapping[str, str]]


def write_comparison(runs: Sequence[Compared], conclusion: str, out: Path) -> None:
    styles = {
        run.name: (DASHES[n // len(COLOURS) % len(DASHES)], COLOURS[n % len(COLOURS)])
        for n, run in enumerate(runs)
    }

    def overlaid(label: str, stage: str, kind: str) -> str:
        axes = new_axes("tokens", label)
        for run in runs:
            curve, (dashes, colour) = (
                dict(run.curves.get(stage, {}).get(kind, ())),
                styles[run.name],
            )
            axes.plot(curve.keys(), curve.values(), color=colour, linestyle=dashes, label=run.name)
        axes.xaxis.set_major_formatter(lambda tokens, _: count(tokens))
        widen(axes)
        if len(runs) <= len(COLOURS):
            axes.legend(frameon=False, fontsize="small")
        return data_url(axes)

    page = template(PAGE, headline=headline).render(
        runs=runs,
        styles=styles,
        conclusion=conclusion,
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
