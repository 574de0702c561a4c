"""What a person sees: bars and tables on a terminal, plain lines anywhere else.

Under `lmkiln run`, a stage's output goes through a pipe to one display. Its details and progress
are then sent as events, which are lines of JSON after a mark.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Protocol

EVENTS_VARIABLE = "LMKILN_EVENTS"
EVENT_MARK = "\x1e"  # ASCII's record separator
EVENT_SECONDS = 0.5  # between two events of progress


class Report(Protocol):
    def __call__(self, done: int, note: str = "") -> None: ...


class Screen(Protocol):
    def line(self, text: str) -> None: ...
    def detail(self, text: str) -> None: ...


_screen: ContextVar[Screen | None] = ContextVar("screen", default=None)


@contextmanager
def showing_on(screen: Screen) -> Iterator[None]:
    """Send what this process says to a display, for the block."""
    token = _screen.set(screen)
    try:
        yield
    finally:
        _screen.reset(token)


def say(text: str = "") -> None:
    """Tell the user something."""
    (screen.line if (screen := _screen.get()) else write)(text)


def detail(text: str = "") -> None:
    """Say what `lmkiln run` keeps for its log, and shows only with `--verbose`."""
    if screen := _screen.get():
        screen.detail(text)
    elif os.environ.get(EVENTS_VARIABLE):
        _send(detail=text)
    else:
        write(text)


def write(text: str) -> None:
    """Print a line, ignoring errors: a closed terminal must not keep a run from saving."""
    with suppress(OSError):
        print(f"{encodable(text)}\n", end="", flush=True)  # in one piece, as ranks share a pipe


def _send(**event: object) -> None:
    write(EVENT_MARK + json.dumps(event))


def encodable(text: str) -> str:
    """Escape what standard output's encoding lacks, as under a Latin-1 locale."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def warn(text: str) -> None:
    say(f"warning: {text}")


def printable(text: str) -> str:
    """Escape control characters, so that generated text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def fenced(text: str, language: str = "text") -> str:
    """Fence text in Markdown, with more backticks than any run of them in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def count(number: float) -> str:
    for suffix, unit in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if number >= 0.9995 * unit:
            return f"{number / unit:.3g}{suffix}"
    return f"{number:.3g}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def flops(per_second: float) -> str:
    if per_second >= 1e12:
        return f"{per_second / 1e12:.1f} TFLOP/s"
    return f"{per_second / 1e9:.0f} GFLOP/s"


def size(n_bytes: float) -> str:
    """Format bytes in the binary units that GPUs are sold in: 24 GB is 24 * 2**30 bytes."""
    for suffix, unit in (("GB", 2**30), ("MB", 2**20), ("KB", 2**10)):
        if n_bytes >= unit:
            return f"{n_bytes / unit:.1f} {suffix}"
    return f"{n_bytes:.0f} bytes"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


def table(rows: Sequence[Sequence[str]], show: Callable[[str], None] = say) -> None:
    """Print aligned columns. Nothing is wrapped or cut, so a log file holds every word."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        show("  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True)).rstrip())


@contextmanager
def progress(title: str, total: int, *, start: int = 0, show: bool = True) -> Iterator[Report]:
    """Yield a function that takes the amount done so far, and a note to show beside it."""
    if not show:
        yield lambda done, note="": None
    elif os.environ.get(EVENTS_VARIABLE):
        yield _Events(title, total, start)
    elif not sys.stdout.isatty():
        yield _Lines(title, total, start)
    else:
        from rich import progress as rich

        columns = (
            rich.TextColumn(title, markup=False),
            rich.BarColumn(bar_width=20),
            rich.TaskProgressColumn(),
            rich.TextColumn("{task.description}", markup=False),
            rich.TimeRemainingColumn(elapsed_when_finished=True),
        )
        bar = rich.Progress(*columns, refresh_per_second=2)
        task = bar.add_task("", total=total, completed=start)
        bar.start()
        try:
            yield lambda done, note="": bar.update(task, completed=done, description=note)
        finally:
            with suppress(OSError):  # the terminal may have gone
                bar.stop()


class _Events:
    """Progress for the display of another process."""

    def __init__(self, title: str, total: int, start: int) -> None:
        self.title, self.total, self.sent_at = title, max(1, total), time.monotonic()
        self._send(start, "")

    def __call__(self, done: int, note: str = "") -> None:
        if done >= self.total or time.monotonic() - self.sent_at >= EVENT_SECONDS:
            self._send(done, note)

    def _send(self, done: int, note: str) -> None:
        _send(progress=self.title, share=min(1, float(done / self.total)), note=note)
        self.sent_at = time.monotonic()


class _Lines:
    """Progress for a log file: a line each tenth of the way, and at least one a minute."""

    def __init__(self, title: str, total: int, start: int) -> None:
        self.title, self.total = title, total
        self.shown_at, self.shown_done = time.monotonic(), start

    def __call__(self, done: int, note: str = "") -> None:
        now = time.monotonic()
        waited, advanced = now - self.shown_at, done - self.shown_done
        if advanced <= 0:
            return
        if done >= self.total or waited >= 60 or (waited >= 2 and advanced >= self.total / 10):
            left = duration(max(0, self.total - done) * waited / advanced)
            share = min(1, done / self.total)
            parts = (f"{self.title} {share:4.0%}", note, f"{left} left" if share < 1 else "")
            say("  ".join(filter(None, parts)))
            self.shown_at, self.shown_done = now, done
