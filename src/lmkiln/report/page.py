"""The report's Jinja template. It is a module so that a change to it makes the stage stale."""

from collections.abc import Callable
from typing import Any

import jinja2

from lmkiln.console import count, duration, printable, size
from lmkiln.training.verdict import is_sound, told


def template(text: str, **filters: Callable[..., Any]) -> jinja2.Template:
    """Compile a page, in which every value is escaped."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(filters, count=count, duration=duration, size=size)
    environment.filters.update(printable=printable, is_sound=is_sound, told=told)
    return environment.from_string(text)


HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
  body { font: 15px/1.5 system-ui, sans-serif; color: #1f2937; background: white;
         max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
  h1 { margin-bottom: 0 }
  code { overflow-wrap: anywhere }
  h2 { margin-top: 2rem; border-bottom: 1px solid #e5e7eb }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums;
          display: block; overflow-x: auto }
  th, td { text-align: left; padding: .2rem 1.5rem .2rem 0; overflow-wrap: normal }
  img { width: 31rem; max-width: 100% }
  pre, .sample { white-space: pre-wrap; background: #f3f4f6; padding: .8rem; border-radius: 6px }
  .tokens span:nth-child(odd) { background: #bfdbfe }
  .verdict { padding: .6rem .8rem; border-left: 4px solid #dc2626; background: #fef2f2 }
  .verdict.sound { border-color: #16a34a; background: #f0fdf4 }
  .chosen { font-weight: bold }
</style>
"""

PAGE = (
    HEAD
    + """{% macro score_table(rows) -%}
<table>
<tr><th>Task<th>Metric<th>Value<th>Standard error<th>Count
{% for task, metric, value, error, count in rows -%}
<tr><td>{{ task }}<td>{{ metric }}<td>{{ "%.4f" | format(value) }}
<td>{{ "%.4f" | format(error) if error is not none }}<td>{{ count }}
{% endfor -%}
</table>
{%- endmacro -%}
{% macro verdict(verdicts) -%}
<p class="verdict{{ " sound" if verdicts.values() | map("is_sound") | min }}">
{{- "" }}<b>Verdict:</b> {{ verdicts | told }}</p>
{%- endmacro -%}
<title>{{ name or "lmkiln" }}: {{ shape.arch }} on {{ text }}</title>
<h1>{{ name or "A run of lmkiln" }}</h1>
<p>{{ date ~ " UTC. " if date }}{{ shape.arch }}, {{ shape.parameters | count }} parameters,
on {{ text }}.</p>
{{ verdict(verdicts) if verdicts }}
<p>Validation loss <b>{{ "%.4f" | format(scores.val_loss) }}</b>,
<b>{{ "%.4f" | format(scores.val_bpb) }}</b> bits per byte.
{% if segments -%}
{{ training.get("tokens", recipe.train.tokens) | count }} tokens
in {{ training.seconds | duration }} of steps,
at {{ "{:,}".format(training.tokens_per_second) }} tokens/s on {{ training.hardware }}.
Skipped steps: {{ training.skipped_steps }}.{% endif %}</p>
{% for title, picture in plots.items() %}<img alt="{{ title }}" src="{{ picture }}">{% endfor %}

<h2>Evaluation</h2>
{{ score_table(score_rows) }}

<h2>Samples</h2>
{% for sample in samples if "model" not in sample -%}
<p class="sample"><b>{{ sample.prompt | printable }}</b>{{ sample.text | printable }}</p>
{% endfor %}
{% if chat -%}
<h2>The chat model</h2>
<p>Tuned on {{ "{:,}".format(chat.training.conversations) }} conversations
of {{ recipe.chat.source }},
for {{ chat.training.epochs }} epochs, in {{ chat.training.seconds | duration }} of steps.
The loss on held-out replies went from {{ "%.4f" | format(chat.training.val_loss_before) }}
to <b>{{ "%.4f" | format(chat.training.val_loss) }}</b>.
Conversations cut at the context: {{ "{:,}".format(chat.training.cut) }}.</p>
<img alt="Loss on replies" src="{{ chat.plot }}">
{{ score_table(chat.scores) }}
{% for sample in samples if "model" in sample -%}
<p class="sample"><b>{{ sample.prompt | printable }}</b>
{{ sample.text | printable }}</p>
{% endfor %}{% endif %}
<h2>Data</h2>
{% for title, source in data.items() -%}
<h3>{{ title }}</h3>
<table>
{% for label, value in source | rows %}<tr><th>{{ label }}<td>{{ value }}
{% endfor -%}
</table>
{% for tokens in source.samples -%}
<p class="sample tokens">{% for token in tokens %}<span>{{ token | visible }}</span>{% endfor %}</p>
{% endfor %}{% else -%}
<p><code>lmkiln data</code> describes it.</p>
{% endfor %}
<h2>Machines and plans</h2>
<p>Of the trials that fit in memory and agree with the reference, the fastest wins. Within 3%, the
plan that was tried first, or that needs less memory, is kept.</p>
{% for title, own in (("Steps", segments), ("The chat's steps", chat.segments if chat else [])) -%}
{% for segment, last in own -%}
<h3>{{ title }} {{ segment.from_step + 1 }} to {{ last }}: {{ segment.machine }}
{%- if segment.nodes > 1 %}, {{ segment.nodes }} nodes{% endif %}</h3>
<p>{{ segment | plan }}.<br>
{% for name, version in segment.versions.items() %}{{ name }} {{ version }}
{{- "." if loop.last else ", " }}{% endfor %}</p>
<table>
<tr><th>Trial<th>Tokens/s<th>Memory<th>Error<th>Verdict
{% for trial in segment.trials -%}
<tr{% if trial.verdict == "chosen" %} class="chosen"{% endif %}><td>{{ trial.plan | plan }}
<td>{{ trial.tokens_per_second | count if trial.tokens_per_second }}
<td>{{ trial.memory_bytes | size if trial.memory_bytes }}
<td>{{ "%.0e" | format(trial.error) if trial.error is not none }}
<td>{{ trial.verdict }}{{ ": " ~ trial.reason | without_paths if trial.reason }}
{% endfor -%}
</table>
{% endfor %}{% endfor %}
<h2>Reproducing it</h2>
<pre>{{ command }}</pre>
{% if "--needs=inputs/" in command -%}
<p>The files that it read have plain names here. Put them under those names in
<code>again/inputs/</code>; the first command checks their hashes.</p>
{% endif -%}
<p>{% if pinned %}On the same kind of machine, that gives the same bits. On another, leave out the
line of <code>hardware</code> keys: the weights then agree within rounding.
{% else %}The weights agree within rounding.{% endif %}</p>
<table>
{% for name, hash in hashes.items() %}<tr><th>SHA-256 of the {{ name }}<td><code>{{ hash }}</code>
{% endfor -%}
</table>
</html>
"""
)
