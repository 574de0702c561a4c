"""How a run is shown: a line for each stage, its progress, and whatever the user should know.

All else that the stages and DVC print goes to a log.
"""

import html
import json
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib import import_module
from pathlib import Path

from lmkiln.checkpoint.progress import LOG, read_log
from lmkiln.console import EVENT_MARK, duration, write
from lmkiln.errors import EXIT_STOPPED, StageFailed
from lmkiln.storage import runs
from lmkiln.workspace import paths

STARTED = "Running stage '"  # DVC's message
NAME_WIDTH = len("conversations")
LOG_BYTES = 2**23  # a longer log is set aside when the next run starts
RATE_EVENTS = 120  # over which the time left is estimated: a minute's worth
LEAST_SECONDS, MOST_SECONDS, SHARE_STEP = 10, 300, 0.2  # between two plain lines of progress
REDRAW_SECONDS, REPLOT_SECONDS = 1, 5  # in a notebook


class Progress:
    """How far a stage has got with one part of its work."""

    def __init__(self, title: str, share: float) -> None:
        self.title, self.share, self.note = title, share, ""
        self._history: deque[tuple[float, float]] = deque(maxlen=RATE_EVENTS)

    def update(self, share: float, note: str) -> None:
        self.share, self.note = share, note
        self._history.append((time.monotonic(), share))

    def __str__(self) -> str:
        parts = [f"{int(100 * self.share):3}%", self.note]
        if self._history and self._history[0][1] < self.share < 1:
            (began, first), (now, _) = self._history[0], self._history[-1]
            parts.append(
                f"{duration((1 - self.share) * (now - began) / (self.share - first))} left"
            )
        return "  ".join(filter(None, parts))


class Display:
    """Shows a run in plain, occasional lines."""

    def __init__(self, root: Path) -> None:
        self.log = paths.home(root) / paths.RUN_LOG
        self.stage = ""  # that is running
        self.progress: Progress | None = None
        self.unused: set[str] = set()  # stages that have nothing to do, and get a line only to fail
        self._began, self._computed, self._listed = 0.0, False, set[str]()
        self._shown_at = self._shown_share = 0.0
        with suppress(OSError):
            self.log.parent.mkdir(parents=True, exist_ok=True)
            if self.log.stat().st_size > LOG_BYTES:
                self.log.replace(self.log.with_suffix(".old.log"))
        self.detail(f"\n--- {datetime.now():%Y-%m-%d %H:%M:%S}")

    @contextmanager
    def running(self, stage: str) -> Iterator[None]:
        """Time DVC's work on a stage, and end with the stage's line."""
        self.stage, self._began, self._computed, ending = stage, time.monotonic(), False, "stopped"
        try:
            yield
            ending = "done"
        except StageFailed as failed:
            ending = "stopped" if failed.args[0] == EXIT_STOPPED else "failed"
            raise
        finally:
            self.stage, self.progress = "", None
            self._listed.discard(stage)
            self.unused -= {stage} if ending != "done" else set()
            took = f"{ending} {'in' if ending == 'done' else 'after'} {duration(self.seconds)}"
            self.settled(stage, took if self._computed or ending != "done" else "cached")

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def settled(self, stage: str, how: str) -> None:
        """Give a stage its line, unless it has one."""
        if stage not in self._listed | self.unused:
            self._listed.add(stage)
            self.line(f"{stage:{NAME_WIDTH}}  {how}")

    def relay(self, line: str) -> None:
        """Take a line of a stage's output, which may end in an event."""
        text, _, coded = line.partition(EVENT_MARK)
        try:
            event = dict(json.loads(coded))
        except (ValueError, TypeError):
            text, event = line, {}
        if text:
            self.line(text)
        if "detail" in event:
            self._computed |= event["detail"].startswith(STARTED)
            self.detail(event["detail"])
        elif "progress" in event:
            self._advance(event["progress"], event["share"], event["note"])

    def _advance(self, title: str, share: float, note: str) -> None:
        if not self.progress or self.progress.title != title or share < self.progress.share:
            self.progress = Progress(title, share)
            self._shown_at, self._shown_share = time.monotonic(), share
            return
        self.progress.update(share, note)
        waited, advanced = time.monotonic() - self._shown_at, share - self._shown_share
        is_due = waited >= MOST_SECONDS or (waited >= LEAST_SECONDS and advanced >= SHARE_STEP)
        if is_due and share < 1:
            self._shown_at, self._shown_share = time.monotonic(), share
            self.milestone(f"{title:{NAME_WIDTH}}  {self.progress}")

    def milestone(self, text: str) -> None:
        self.line(text)

    def line(self, text: str) -> None:
        self.detail(text)
        write(text)

    def detail(self, text: str) -> None:
        with suppress(OSError), self.log.open("a", encoding="utf-8", errors="replace") as log:
            log.write(f"{text}\n")

    def tick(self) -> None:
        """Redraw whatever is live. Plain lines have nothing of the kind."""


def choose_display(root: Path, *, verbose: bool = False) -> Display | None:
    """Return the display that suits standard output; or None, which leaves it to the stages."""
    if "ipykernel" in sys.modules and import_module("IPython").get_ipython():
        return NotebookDisplay(root, verbose=verbose)
    if verbose:
        return None
    is_live = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    return TerminalDisplay(root) if is_live else Display(root)


class TerminalDisplay(Display):
    """Shows the running stage on one live line, below those that have ended."""

    def __init__(self, root: Path) -> None:
        from rich.console import Console

        super().__init__(root)
        self._console, self._drawn = Console(highlight=False), ""

    def milestone(self, text: str) -> None:
        self.detail(text)

    def line(self, text: str) -> None:
        self._draw("")
        super().line(text)

    def tick(self) -> None:
        if not (progress := self.progress):
            self._draw(f"{self.stage:{NAME_WIDTH}}  running for {duration(self.seconds)}")
            return
        start, end = f"{progress.title}  ", f" {progress}"
        width = max(5, min(20, self._console.width - len(start + end) - 1))
        full, empty = "#-" if self._console.options.ascii_only else "━─"
        self._draw(start + (full * int(width * progress.share)).ljust(width, empty) + end)

    def _draw(self, text: str) -> None:
        if (text := text[: self._console.width - 1]) != self._drawn:
            self._drawn = text
            with suppress(OSError):  # the terminal may have gone
                print(f"\r\x1b[2K{text}", end="", file=sys.stdout, flush=True)


class NotebookDisplay(Display):
    """Shows the lines, a bar and the curves in one output of a cell, which it keeps up to date."""

    def __init__(self, root: Path, *, verbose: bool) -> None:
        self._root, self._verbose, self._lines = root, verbose, list[str]()
        self._plots: dict[str, str] = {}  # by stage
        self._drawn_at = self._plotted_at = 0.0
        self._output = import_module("IPython.display").DisplayHandle()
        self._output.display({"text/plain": ""}, raw=True)
        super().__init__(root)

    def milestone(self, text: str) -> None:
        self.detail(text)

    def detail(self, text: str) -> None:
        super().detail(text)
        self._lines += [text] * self._verbose

    def line(self, text: str) -> None:
        super().detail(text)
        self._lines.append(text)
        self._draw()

    def tick(self) -> None:
        has_ended = bool(self.progress and self.progress.share == 1)
        if time.monotonic() - self._plotted_at >= (REDRAW_SECONDS if has_ended else REPLOT_SECONDS):
            self._plot()
        if time.monotonic() - self._drawn_at >= REDRAW_SECONDS:
            self._draw()

    def _plot(self) -> None:
        from lmkiln.report.curves import loss_plot

        live = (run for run in runs.unfinished_runs(self._root) if run.is_live)
        if (run := next(live, None)) and (log := read_log(run.folder / LOG)):
            self._plots[self.stage] = loss_plot(log, f"{self.stage} loss", from_scratch=False)
        self._plotted_at = time.monotonic()

    def _draw(self) -> None:
        text = "\n".join(self._lines)
        page = f"<pre>{html.escape(text)}</pre>"
        if progress := self.progress:
            bar = f'<progress value="{progress.share:.3f}"></progress>'
            page += f"<pre>{html.escape(progress.title)} {bar} {html.escape(str(progress))}</pre>"
        elif self.stage:
            page += f"<pre>{html.escape(self.stage)} running for {duration(self.seconds)}</pre>"
        page += "".join(f'<img alt="Loss" src="{plot}">' for plot in self._plots.values())
        self._output.update({"text/plain": text, "text/html": page}, raw=True)
        self._drawn_at = time.monotonic()
