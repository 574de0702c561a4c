"""Render the HTML pages. Each is one file that needs no network."""

from pathlib import Path

import jinja2

from lmkiln.console import count, duration, printable, size
from lmkiln.training.verdict import is_sound, told

TEMPLATES = Path(__file__).parent


def render(template: Path, **values: object) -> str:
    """Render a template that extends base.html.jinja. Every value is escaped."""
    loader = jinja2.FileSystemLoader([template.parent, TEMPLATES])
    jinja = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    jinja.filters.update(count=count, duration=duration, size=size, printable=printable)
    jinja.filters.update(is_sound=is_sound, told=told)
    return jinja.get_template(template.name).render(values)


HEAD = render(TEMPLATES / "base.html.jinja")
