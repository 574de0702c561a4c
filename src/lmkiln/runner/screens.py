"""The displays that are live: in a terminal, and in a notebook."""

import html
import os
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from lmkiln.checkpoint.progress import LOG, read_log
from lmkiln.console import duration
from lmkiln.runner.display import NAME_WIDTH, Display
from lmkiln.storage import runs

REDRAW_SECONDS, REPLOT_SECONDS = 1, 5  # in a notebook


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
