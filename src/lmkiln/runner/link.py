"""The executor's link to shared storage. It outlasts an outage, and pushes what waited after it."""

import math
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from lmkiln.console import duration, say, warn
from lmkiln.distributed.nodes import REMIND_SECONDS
from lmkiln.errors import LmkilnError
from lmkiln.runner.sharing import publish_stage
from lmkiln.storage import objects
from lmkiln.storage.remote import TRIES, Remote, open_remote, retry, without_secrets
from lmkiln.workspace import dvc_internals, lockfile
from lmkiln.workspace.dvc import has_remote
from lmkiln.workspace.graph import Graph

POLL_SECONDS, OUTAGE_POLL_SECONDS = 1, 15  # of a node that waits for shared storage


class Link:
    """Without a remote, its methods do nothing."""

    def __init__(self, root: Path, graph: Graph) -> None:
        self.root, self.graph, self.exists = root, graph, has_remote(root)
        self.is_offline = False
        self.unpushed: list[str] = []  # stages
        self._remote: Remote | None = None

    @cached_property
    def cache(self) -> Path:
        return dvc_internals.cache_folder(self.root)

    @property
    def tries(self) -> int:
        return 1 if self.is_offline else TRIES

    @property
    def store(self) -> objects.Store:
        """The workspace's objects, without the remote if that has just failed."""
        store = objects.Store(self.root)
        store.cache, store.remote = self.cache, None if self.is_offline else self._remote
        return store

    def attempt(self, purpose: str, work: Callable[[Remote], object]) -> None:
        """Work on the remote. If it fails, say so and go on."""
        if not self.exists:
            return
        try:
            retry(lambda: work(self._open()), self.tries)
            self.is_offline = False
        except LmkilnError as error:
            warn(f"Cannot {purpose} in shared storage ({without_secrets(str(error))}). Going on.")
            self.is_offline = True

    def queue(self, stage: str) -> None:
        if self.exists and stage not in self.unpushed:
            self.unpushed.append(stage)

    def push(self) -> bool:
        """Push the stages that are queued, and return whether all have arrived."""

        def publish(remote: Remote) -> None:
            while self.unpushed:
                publish_stage(self.root, remote, self.cache, self.graph, self.unpushed[0])
                self.unpushed.pop(0)

        if self.unpushed:
            self.attempt("push", publish)
        return not self.unpushed

    def has_lost(self, stage: str, entry: lockfile.Entry, outputs: list[str]) -> bool:
        """Return whether the remote answers, and both it and the cache lack some output."""
        tops, missing = objects.named(entry, outputs), list[str]()
        self.attempt(
            f"look for the files of {stage}",
            lambda remote: missing.extend(objects.missing(remote, self.cache, tops)),
        )
        return bool(missing) and not objects.in_cache(self.cache, missing)

    def wait(
        self, what: str, is_done: Callable[[], bool], tick: Callable[[], object] = lambda: None
    ) -> None:
        started, said_at = time.monotonic(), -math.inf
        while not is_done():
            if (now := time.monotonic()) - said_at >= REMIND_SECONDS:
                said_at = now
                say(f"Waiting for {what}; {duration(now - started)} so far.")
            tick()
            time.sleep(OUTAGE_POLL_SECONDS if self.is_offline else POLL_SECONDS)
            self.is_offline = False

    def _open(self) -> Remote:
        self._remote = self._remote or open_remote(self.root)
        return self._remote
