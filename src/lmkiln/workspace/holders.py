"""Who holds a lock, and how far its run has got.

A record beside the lock names a process. All else is read from that process as it runs, so a
record that a dead one has left says nothing.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import psutil

from lmkiln.checkpoint.unfinished import runs_in
from lmkiln.console import duration, printable
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, write_versioned
from lmkiln.processes import identity
from lmkiln.workspace import paths

VERSION, SUFFIX = 1, ".holder.json"
own_name = ContextVar("own_name", default="")  # what others call this run, if not by its command


@dataclass(frozen=True)
class Holder:
    name: str
    pid: int


@contextmanager
def recorded(lock: Path) -> Iterator[None]:
    """Name this process as the holder of a lock that it has taken."""
    record = lock.with_suffix(SUFFIX)
    command = " ".join([Path(sys.argv[0].removesuffix("__main__.py")).name, *sys.argv[1:2]])
    content = {"name": printable(own_name.get() or command), "process": identity(os.getpid())}
    with suppress(OSError):  # `lmkiln clean` must work on a full disk
        write_versioned(record, VERSION, content)
    try:
        yield
    finally:
        record.unlink(missing_ok=True)


def holder_of(lock: Path) -> Holder | None:
    with suppress(LmkilnError, OSError, LookupError, TypeError):
        record = read_versioned(lock.with_suffix(SUFFIX), VERSION)
        if identity(pid := record["process"][0]) == record["process"]:
            return Holder(record["name"], pid)
    return None


def describe(holder: Holder) -> str:
    """Return which run it is and how far it is, as part of a sentence."""
    with suppress(psutil.Error):
        process = psutil.Process(holder.pid)
        who = f"{holder.name} (process {holder.pid} in {process.cwd()})"
        return printable(", ".join(filter(None, (who, _position(process)))))
    return holder.name


def stage_of(process: psutil.Process) -> str:
    """Return the name that DVC gives the stage that a process belongs to, if it belongs to one."""
    return process.environ().get("DVC_STAGE", "").rpartition(":")[2]


def _position(holder: psutil.Process) -> str:
    family = holder.children(recursive=True)
    for process in family:
        with suppress(psutil.Error, LmkilnError):  # the stage has just ended
            if stage := stage_of(process):
                runs = runs_in(paths.home(Path(process.cwd())) / paths.CHECKPOINTS)
                own = next((run for run in runs if run.pid in {x.pid for x in family}), None)
                age = f"begun {duration(max(0, time.time() - process.create_time()))} ago"
                return f"at the stage {stage}, {(own and own.progress) or age}"
    return ""
