"""Render HTML pages and their plots. Each page is one file that needs no network."""

import base64
import html
import io
import logging
import re
from pathlib import Path
from typing import Any

import jinja2
from jinja2.filters import do_mark_safe

from lmkiln.console import count, duration, plural, printable, size
from lmkiln.training.verdict import combined_verdict, is_sound

TEMPLATES = Path(__file__).parent
BLUE, RED, GREY = "#2563eb", "#dc2626", "#6b7280"


def render(template: Path, **values: object) -> str:
    """Render a template that extends base.html.jinja. Every value is escaped."""
    loader = jinja2.FileSystemLoader([template.parent, TEMPLATES])
    jinja = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    jinja.filters.update(count=count, duration=duration, size=size, printable=printable)
    jinja.filters.update(is_sound=is_sound, told=combined_verdict, prose=prose, plural=plural)
    return jinja.get_template(template.name).render(values)


def prose(text: str) -> str:
    """Escape a sentence, and set what it has between backticks as code."""
    return do_mark_safe(re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text)))


def new_axes(x_label: str, y_label: str) -> Any:
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it logs building its font cache
    from matplotlib.figure import Figure

    axes = Figure(figsize=(5.2, 3), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.ticklabel_format(useOffset=False)
    return axes


def data_url(axes: Any) -> str:
    import matplotlib

    picture = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "lmkiln"}):  # the same bytes every time
        axes.figure.savefig(picture, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
