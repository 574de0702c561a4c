"""Checkpoints to and from `<remote>/resume/<run>/`. DVC pushes nothing of an unfinished stage.

The train stage runs this as a process, `python -m lmkiln.pipeline.mirror`, so that no fault or
delay of the storage can reach training.
"""

import os
import select
import signal
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

from lmkiln.checkpoint import folder
from lmkiln.console import say, warn
from lmkiln.errors import LmkilnError
from lmkiln.pipeline.remote import Remote, Unreachable

PREFIX = "resume"
FLUSH_SECONDS = 120  # that the last checkpoint may take, once training has stopped
FETCH_TRIES = 3


def stored_checkpoints(remote: Remote) -> dict[str, list[str]]:
    """Each run's complete checkpoints, the newest first. A manifest is uploaded last."""
    runs = defaultdict(list)
    for path in sorted(remote.files(PREFIX), reverse=True):
        if (
            len(path.parts) == 3
            and path.name == folder.MANIFEST
            and folder.NAME.fullmatch(path.parts[1])
        ):
            runs[path.parts[0]].append(path.parts[1])
    return dict(runs)


def upload(remote: Remote, checkpoint: Path) -> None:
    target = f"{PREFIX}/{checkpoint.parent.name}/{checkpoint.name}"
    for name in (*folder.listed_files(checkpoint, checkpoint.name), folder.MANIFEST):
        remote.put(checkpoint / name, f"{target}/{name}")


def download(remote: Remote, source: str, name: str, run: Path) -> None:
    with folder.staging(run) as new:
        remote.get(f"{PREFIX}/{source}/{name}/{folder.MANIFEST}", new / folder.MANIFEST)
        present = {path.name for path in remote.files(f"{PREFIX}/{source}/{name}")}
        for file in folder.listed_files(new, name).keys() & present:
            remote.get(f"{PREFIX}/{source}/{name}/{file}", new / file)
        folder.check(new, name)
        folder.publish(new, name)


def fetch(remote: Remote, run: Path, *, adopt: bool) -> None:
    """Bring the newest sound checkpoint, if it is further on than this machine's."""
    here = folder.newest_sound(run)
    reached, recipe = folder.step_of(here.name) if here else 0, run.name.partition("-")[0]
    offers = [
        (name, source)
        for source, names in stored_checkpoints(remote).items()
        for name in names
        if source.partition("-")[0] == recipe and folder.step_of(name) > reached
    ]
    told = False
    for name, source in sorted(offers, reverse=True):
        step = folder.step_of(name)
        if source != run.name and not adopt:
            if not told:
                warn(other_code_message("Shared storage", step))
            told = True
            continue
        try:
            download(remote, source, name, run)
        except folder.Damaged as error:
            warn(f"Shared storage's checkpoint of step {step:,} is not used: {error}.")
        else:
            say(f"Fetched the checkpoint of step {step:,} from shared storage.")
            return


def other_code_message(place: str, step: int) -> str:
    return (
        f"{place} has this recipe at step {step:,}, trained by other code, and it is not used. "
        "To go on from it, stop and use `lmkiln run --adopt`."
    )


class Uploader:
    """Keeps the remote up with the newest checkpoint. It removes only those that it has had."""

    def __init__(self, root: Path, run: Path, keep: int) -> None:
        self.root, self.run, self.keep = root, run, keep
        self.remote: Remote | None = None
        self.sent: list[str] = []
        self.begun = {path.name for path in folder.checkpoints(run)}
        self.failures = 0

    def sync(self) -> bool:
        """Returns whether the remote is up to date."""
        newest = next(iter(folder.checkpoints(self.run)), None)
        if newest is None or newest.name in self.sent:
            return True
        try:
            self._send(newest)
        except (LmkilnError, OSError) as error:
            if newest.exists():  # or else it was only overtaken by a newer one
                if not self.failures:
                    warn(f"Checkpoints are not reaching shared storage ({error}). Retrying.")
                self.failures += 1
            return False
        if self.failures:
            say("Shared storage is back, and has the newest checkpoint.")
        self.failures = 0
        return True

    def _send(self, checkpoint: Path) -> None:
        remote = self.remote = self.remote or Remote(self.root)
        self.begun.add(checkpoint.name)
        stored = stored_checkpoints(remote).get(self.run.name, [])
        if checkpoint.name not in stored:
            upload(remote, checkpoint)
        self.sent.append(checkpoint.name)
        kept = sorted(self.begun & {*stored, checkpoint.name})[-self.keep :]
        for name in self.begun - set(kept):
            remote.remove(f"{PREFIX}/{self.run.name}/{name}")
            self.begun.remove(name)


def keep_uploading(uploader: Uploader) -> None:
    """Until standard input closes, as it does however the train stage ends; then once more."""
    ended = threading.Event()

    def wait_for_end() -> None:
        select.select([sys.stdin], [], [])
        ended.set()
        time.sleep(FLUSH_SECONDS)
        warn("The last checkpoint is taking too long to upload. It is on this machine only.")
        os._exit(1)

    threading.Thread(target=wait_for_end, daemon=True).start()
    while not ended.wait(min(30, 0.2 * 2 ** min(uploader.failures, 8))):
        uploader.sync()
    if not (uploader.sync() or uploader.sync()):
        warn("The last checkpoint is on this machine only. The next run here uploads it.")


def main(action: str, root: Path, run: Path, keep: int) -> None:
    if action == "upload":
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)  # the checkpoint that they cause is yet to come
        keep_uploading(Uploader(root, run, keep))
        return
    for tries in range(1, FETCH_TRIES + 1):
        try:
            fetch(Remote(root), run, adopt=action == "adopt")
            return
        except Unreachable as error:
            if tries == FETCH_TRIES:
                warn(f"Cannot look for checkpoints in shared storage ({error}). Using local ones.")
            else:
                time.sleep(tries)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
