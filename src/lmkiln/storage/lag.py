"""Report how far shared storage is behind this machine's checkpoints."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lmkiln.checkpoint import folder
from lmkiln.console import say, warn

LINE_SECONDS = 60  # the least time between two plain lines
LARGE_LAG = 3  # saves
POLL_SECONDS = 0.1


class Lag:
    """Counts saves as they appear, since most are pruned before a slow upload ends."""

    def __init__(self, run: Path) -> None:
        self.run = run
        self.stored: int | None = None  # the newest step that shared storage is known to have
        self._saves: set[int] = set()
        self._first = self._newest()  # saves before it may have been sent by an earlier run
        self._warn_at = LARGE_LAG
        self._shown_at, self._shown = -math.inf, ""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keep counting and reporting while the block uploads."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(POLL_SECONDS):
                self._report(usual=1)  # the one in flight

        self._count_saves()
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def arrived(self, step: int) -> None:
        self.stored = step
        self._report(usual=0)

    def _newest(self) -> int:
        return max((folder.step_of(path.name) for path in folder.checkpoints(self.run)), default=0)

    def _count_saves(self) -> int:
        """Count the saves that are newer than the stored one."""
        steps = {folder.step_of(path.name) for path in folder.checkpoints(self.run)}
        oldest = self._first if self.stored is None else self.stored + 1
        self._saves = {step for step in self._saves | steps if step >= oldest}
        return len(self._saves)

    def _report(self, usual: int) -> None:
        """Show a lag of more than `usual` saves, and its end."""
        behind = self._count_saves()
        line = describe(self.stored, self._saves)
        if behind >= self._warn_at:
            warn(
                f"{line} Uploads are not keeping up, so losing this machine would lose those "
                "steps. Faster storage would shorten the lag."
            )
            self._warn_at = 2 * behind  # so that a steady lag is warned of once
        elif line == self._shown or time.monotonic() - self._shown_at < LINE_SECONDS:
            return
        elif behind > usual or (self._shown and not behind):
            say(line)
        else:
            return
        self._shown_at, self._shown = time.monotonic(), line if behind else ""


def describe(stored: int | None, saves: set[int]) -> str:
    """Describe the stored step and the newer saves, in one sentence."""
    has = "no checkpoint from this machine yet" if stored is None else f"step {stored:,}"
    if not saves:
        return f"Shared storage has {has}, and has caught up."
    steps = max(saves) - (stored or 0)
    return (
        f"Shared storage has {has}, and is {_counted(len(saves), 'save')} "
        f"({_counted(steps, 'step')}) behind."
    )


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
