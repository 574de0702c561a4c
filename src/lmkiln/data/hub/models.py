"""Fetch a model's files into the hub client's cache, and show the progress in lmkiln's display."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import tqdm

from lmkiln.console import Report, progress, size
from lmkiln.data.hub.failures import hub_errors, with_retries

QUIET_SECONDS = 1.0  # a download that is over sooner shows nothing
LOCAL_MODEL = "A model can also be a folder on this machine: give its path in place of hf:{}."
LOCAL_TOKENIZER = "tokenizer.source can also be a file on this machine."


def fetch_model(repository: str, patterns: Sequence[str]) -> Path:
    """Return a folder with those of a model's files that match the patterns."""

    def attempt() -> str:
        with _shown(f"fetch {repository}") as bar:
            return snapshot_download(repository, allow_patterns=list(patterns), tqdm_class=bar)

    with hub_errors(repository, LOCAL_MODEL.format(repository)):
        return Path(with_retries(attempt))


def fetch_tokenizer_file(repository: str, name: str, remedy: str) -> Path | None:
    """Return one file of a model, or None if it has no such file."""

    def attempt() -> str:
        with _shown(f"fetch {name}") as bar:
            return hf_hub_download(repository, name, tqdm_class=bar)

    with hub_errors(repository, remedy, local=LOCAL_TOKENIZER), suppress(RemoteEntryNotFoundError):
        return Path(with_retries(attempt))
    return None


@contextmanager
def _shown(title: str) -> Iterator[Any]:
    """Yield a class for the client's bars, which draws nothing and reports their bytes."""
    bars: list[Any] = []
    reports: dict[int, Report] = {}  # by the total, which grows as the client starts on each file
    # The client's threads update the bars, and only this thread's context has the display.
    began, context, lock = time.monotonic(), copy_context(), threading.Lock()

    def show() -> None:
        # One bar counts the bytes that arrive, and pads its total. Another counts those written.
        total = min((bar.total or 0 for bar in bars), default=0)
        if total and time.monotonic() - began >= QUIET_SECONDS:
            done = int(min(total, max(bar.n for bar in bars)))
            if total not in reports:
                stack.close()
                reports[total] = stack.enter_context(progress(title, total, start=done))
            reports[total](done, f"{size(done)} of {size(total)}")

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
            if options.get("unit") == "B":
                bars.append(self)

        def update(self, n: float | None = 1) -> None:
            with lock:
                self.n += n or 0
                context.run(show)

    with ExitStack() as stack:
        yield Bar
