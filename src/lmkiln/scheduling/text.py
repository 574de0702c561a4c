"""Text for Prefect's UI, which shows artifacts as Markdown, and logs and messages as they are."""

import re
import textwrap
from collections.abc import Iterable, Sequence

from lmkiln.console import fenced, printable

WIDTH = 72  # of fenced text, which the UI does not wrap
# As messages and verdicts write one.
COMMAND = re.compile(r"`((?:lmkiln|dvc|prefect|hf|pip|make) [^`\n]+)`")


def plain(message: str) -> str:
    """Return a message with its commands in quotes, for a place that shows no Markdown."""
    return COMMAND.sub(r'"\1"', message)


def as_prose(message: str) -> str:
    """Return a message as Markdown in which its commands are code, and all else is text."""
    parts = COMMAND.split(_one_line(message))
    return "".join(f"`{x}`" if n % 2 else _literal(x) for n, x in enumerate(parts))


def as_text(text: str) -> str:
    lines = (textwrap.fill(line, WIDTH) for line in printable(text).split("\n"))
    return fenced("\n".join(lines)) + "\n"


def escaped(text: object) -> str:
    """Make a line of text mean nothing in Markdown."""
    return _literal(_one_line(str(text)))


def as_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([*map(escaped, row)] for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _literal(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|#~&!]", r"\\\g<0>", text)
