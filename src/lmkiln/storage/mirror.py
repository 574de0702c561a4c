"""Checkpoints to and from `<remote>/resume/<run>/`. DVC pushes nothing of an unfinished stage.

The train stage runs this as a process, `python -m lmkiln.storage.mirror`, so that no
fault or delay of the storage can reach training.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lmkiln.checkpoint import folder
from lmkiln.console import duration, say, warn
from lmkiln.drive import LEAST_CHECKPOINTS, is_on_drive
from lmkiln.errors import LmkilnError
from lmkiln.processes import run_child, start_child
from lmkiln.signals import stop_signals
from lmkiln.storage import runs
from lmkiln.storage.remote import Remote, Unreachable, open_remote, retry
from lmkiln.workspace.dvc import has_remote

PREFIX = "resume"
FLUSH_SECONDS = 120  # that an upload may go without progress, once training has stopped
ANNOUNCE_SECONDS = 5  # that the last upload may take before the wait is explained
REMIND_SECONDS = 60
LARGE_LAG = 3  # saves that the storage may be behind without a warning


@contextmanager
def mirrored(root: Path, run: Path, keep: int, former: str, *, adopt: bool) -> Iterator[None]:
    """Fetch the run's newest checkpoint, and upload those that the block saves.

    `former` is another name that the run may have in shared storage.
    """
    if not has_remote(root):
        yield
        return
    command, arguments = [sys.executable, "-m", __name__], [str(root), str(run), str(keep), former]
    if code := run_child([*command, "adopt" if adopt else "fetch", *arguments], {}, root):
        raise LmkilnError(f"Looking for checkpoints in shared storage ended with code {code}.")
    # Leaving the block closes the uploader's input, and waits while it sends the last checkpoint.
    with start_child(
        [*command, "upload", *arguments],
        {},
        ignoring=stop_signals(),  # the checkpoint that they cause is yet to come
        outlives=True,
        stdin=subprocess.PIPE,
        start_new_session=True,
    ) as uploader:
        yield
        if uploader.poll() is not None:
            warn("The process that mirrors checkpoints died during training.")
        uploader.kill()  # the result itself is pushed next


def stored_checkpoints(remote: Remote) -> dict[str, list[str]]:
    """List each run's checkpoints that have a manifest, which is uploaded last; newest first."""
    found = defaultdict(list)
    for path in sorted(remote.files(PREFIX), reverse=True):
        if (
            len(path.parts) == 3
            and path.name == folder.MANIFEST
            and folder.NAME.fullmatch(path.parts[1])
        ):
            found[path.parts[0]].append(path.parts[1])
    return dict(found)


def remove_run(remote: Remote, name: str) -> None:
    for prefix in (PREFIX, runs.PROGRESS):
        remote.remove(f"{prefix}/{name}")


def remove_replaced_run(remote: Remote, name: str) -> None:
    """Remove a run whose result, or whose copy under another name, has just been stored."""
    if remote.folder:
        folder.spare_one(remote.folder / PREFIX / name)
    remove_run(remote, name)


def upload(remote: Remote, checkpoint: Path) -> None:
    """Send a checkpoint, leaving out the files that an interrupted attempt has already sent."""
    target = f"{PREFIX}/{checkpoint.parent.name}/{checkpoint.name}"
    arrived = [str(path) for path in remote.files(target)]
    sizes = dict(zip(arrived, remote.sizes([f"{target}/{name}" for name in arrived]), strict=True))
    for name in folder.listed_files(checkpoint, checkpoint.name):
        if sizes.get(name) != (checkpoint / name).stat().st_size:
            remote.put(checkpoint / name, f"{target}/{name}")
    remote.put(checkpoint / folder.MANIFEST, f"{target}/{folder.MANIFEST}")


def download(remote: Remote, source: str, name: str, run: Path) -> None:
    with folder.staging(run) as new:
        remote.get(f"{PREFIX}/{source}/{name}/{folder.MANIFEST}", new / folder.MANIFEST)
        present = {path.name for path in remote.files(f"{PREFIX}/{source}/{name}")}
        for file in folder.listed_files(new, name).keys() & present:
            remote.get(f"{PREFIX}/{source}/{name}/{file}", new / file)
        folder.check(new, name)
        folder.publish(new, name)


def fetch(remote: Remote, run: Path, former: str = "", *, adopt: bool) -> None:
    """Download the newest sound checkpoint, if it is further on than this machine's."""
    here = folder.newest_sound(run)
    reached, stored = folder.step_of(here.name) if here else 0, stored_checkpoints(remote)
    recipes = {name.partition("-")[0] for name in (run.name, former)}
    offers = [
        (name, source)
        for source, names in stored.items()
        for name in names
        if source.partition("-")[0] in recipes and folder.step_of(name) > reached
    ]
    told = False
    for name, source in sorted(offers, reverse=True):
        step = folder.step_of(name)
        if source not in (run.name, former) and not adopt:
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
            break
    if former in stored and (newest := folder.newest_sound(run)):
        upload(remote, newest)
        remove_replaced_run(remote, former)


def other_code_message(place: str, step: int) -> str:
    return (
        f"{place} has this recipe at step {step:,}, trained by other code, and it is not used. "
        "To go on from it, stop and use `lmkiln run --adopt`."
    )


class Uploader:
    """Keeps the newest checkpoints in the remote. It never removes those of another machine."""

    def __init__(self, root: Path, run: Path, keep: int) -> None:
        self.root, self.run, self.keep = root, run, keep
        self.remote: Remote | None = None
        self.sent: list[str] = []
        self.begun = {path.name for path in folder.checkpoints(run)}
        self._first_step = max(map(folder.step_of, self.begun), default=1)
        self.failures = 0
        self._unsent_steps: set[int] = set()  # counted as they appear, since most are pruned
        self._warn_at = LARGE_LAG
        self._removal_failed = False

    def sync(self) -> bool:
        """Send the newest checkpoint, however long it takes. Returns whether it is still newest."""
        if (newest := self._unsent()) is None:
            return True
        try:
            with folder.uploading(newest):
                remote = self.remote = self.remote or open_remote(self.root)
                stored = self._send(remote, newest)
        except (LmkilnError, OSError) as error:
            if newest.exists():  # or else it was pruned just before it was marked
                if not self.failures:
                    warn(f"Checkpoints are not reaching shared storage ({error}). Retrying.")
                self.failures += 1
            return False
        if self.failures:
            say(f"Shared storage is back, and has step {folder.step_of(newest.name):,}.")
        self.failures = 0
        self._remove_old(remote, stored)
        return self._unsent() is None

    def report_lag(self) -> None:
        """Warn when uploads fall behind the saves, and again each time that the lag doubles."""
        stored = folder.step_of(self.sent[-1]) if self.sent else self._first_step - 1
        saves = {folder.step_of(path.name) for path in folder.checkpoints(self.run)}
        self._unsent_steps = {step for step in self._unsent_steps | saves if step > stored}
        if (behind := len(self._unsent_steps)) >= self._warn_at:
            self._warn_at = 2 * behind
            warn(
                f"Shared storage is {behind} saves ({max(self._unsent_steps) - stored:,} steps) "
                "behind. Uploads are not keeping up, so losing this machine would lose those steps."
            )

    def _unsent(self) -> Path | None:
        newest = next(iter(folder.checkpoints(self.run)), None)
        return newest if newest and newest.name not in self.sent else None

    def _send(self, remote: Remote, checkpoint: Path) -> set[str]:
        """Upload a checkpoint. Returns the names of all that the remote then has of this run."""
        self.begun.add(checkpoint.name)
        stored = stored_checkpoints(remote).get(self.run.name, [])
        if checkpoint.name not in stored:
            upload(remote, checkpoint)
        self.sent.append(checkpoint.name)
        return {*stored, checkpoint.name}

    def _remove_old(self, remote: Remote, stored: set[str]) -> None:
        least = LEAST_CHECKPOINTS if remote.folder and is_on_drive(remote.folder) else 1
        kept = sorted(self.begun & stored)[-max(self.keep, least) :]
        try:
            for name in self.begun - set(kept):
                remote.remove(f"{PREFIX}/{self.run.name}/{name}")
                self.begun.remove(name)
        except Unreachable as error:
            if not self._removal_failed:
                warn(
                    f"Old checkpoints cannot be removed from shared storage ({error}). "
                    "That is tried again after each upload."
                )
            self._removal_failed = True
        else:
            self._removal_failed = False


def keep_uploading(uploader: Uploader) -> None:
    """Upload checkpoints until standard input closes with the train stage, then once more."""
    ended, flushed = threading.Event(), threading.Event()

    def wait_for_end() -> None:
        while not select.select([sys.stdin], [], [], 0.5)[0]:
            uploader.report_lag()
        ended.set()
        _supervise_flush(uploader, flushed)

    supervisor = threading.Thread(target=wait_for_end, daemon=True)
    supervisor.start()
    arguments = (uploader.root, uploader.run, ended)
    poster = threading.Thread(target=runs.keep_posting, args=arguments, daemon=True)
    poster.start()
    while not ended.wait(min(30, 0.2 * 2 ** min(uploader.failures, 8))):
        uploader.sync()
    if not (uploader.sync() or uploader.sync()):
        warn("The last checkpoint is on this machine only. The next run here uploads it.")
    flushed.set()
    poster.join(ANNOUNCE_SECONDS)
    supervisor.join()


def _supervise_flush(uploader: Uploader, flushed: threading.Event) -> None:
    """Explain a long wait for the last upload, and end the process if the upload stalls."""
    stopped_at = time.monotonic()
    announce_at = stopped_at + ANNOUNCE_SECONDS
    while not flushed.wait(0.1):
        now = time.monotonic()
        progressed_at = max(stopped_at, uploader.remote.progressed_at if uploader.remote else 0)
        if now - progressed_at > FLUSH_SECONDS:
            warn(
                f"Shared storage has taken nothing for {duration(FLUSH_SECONDS)}. The last "
                "checkpoint is on this machine only. The next run here uploads it."
            )
            os._exit(1)
        if now >= announce_at:
            say(
                "Waiting for the last checkpoint to reach shared storage "
                f"({duration(now - stopped_at)} so far). It is safe on this machine: "
                f"`kill -9 {os.getpid()}` ends the wait."
            )
            announce_at = now + REMIND_SECONDS


def main(action: str, root: Path, run: Path, keep: int, former: str = "") -> None:
    if action == "upload":
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)  # the checkpoint that they cause is yet to come
        keep_uploading(Uploader(root, run, keep))
        return
    try:
        retry(lambda: fetch(open_remote(root), run, former, adopt=action == "adopt"))
    except Unreachable as error:
        warn(f"Cannot look for checkpoints in shared storage ({error}). Using local ones.")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]), *sys.argv[5:])
    os._exit(0)  # Python would flush lines that a closed terminal has refused, and exit with 120
