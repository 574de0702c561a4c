"""A running job's progress, posted in `<remote>/progress/<run>/` for other machines to read."""

import socket
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from lmkiln.checkpoint.progress import Progress
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, write_versioned
from lmkiln.storage import runs
from lmkiln.storage.remote import Remote

VERSION = 1
PREFIX = "progress"
EVERY_SECONDS = 15
SILENT_SECONDS = 120  # after which a run is no longer taken to be training


@dataclass(frozen=True)
class Bulletin:
    machine: str
    description: str
    progress: Progress
    stopped: bool
    needs: Sequence[str] = ()  # the outputs that the run trains from

    @property
    def age(self) -> float:
        return max(0, time.time() - self.progress.at)

    @property
    def is_live(self) -> bool:
        return not self.stopped and self.age < SILENT_SECONDS


def keep_posting(root: Path, run: Path, ended: threading.Event) -> None:
    """Post until training has ended, then once more. The mirror tells of any outage."""
    remote, wait, stopped = None, 1, False
    while not stopped:
        stopped = ended.wait(wait)
        with suppress(LmkilnError, OSError):
            if progress := (state := runs.read_run(run)).progress:
                wait, remote = EVERY_SECONDS, remote or Remote(root)
                bulletin = Bulletin(
                    socket.gethostname(), state.description, progress, stopped, state.needs
                )
                with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
                    write_versioned(file := Path(folder, "file"), VERSION, asdict(bulletin))
                    remote.put(file, f"{PREFIX}/{run.name}/bulletin.json")


def read_bulletins(remote: Remote) -> dict[str, Bulletin]:
    """Return each run's latest bulletin, by the run's name."""
    found = {}
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
        for path in map(Path, remote.fetch_new(PREFIX, Path(folder))):
            with suppress(LmkilnError, TypeError, KeyError):  # damaged, or of a later release
                fields = read_versioned(folder / path, VERSION)
                fields["progress"] = Progress(**fields["progress"])
                found[path.parts[0]] = Bulletin(**fields)
    return found
