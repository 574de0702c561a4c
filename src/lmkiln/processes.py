"""Child processes that neither outlive their parent nor report home."""

import contextvars
import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil

from lmkiln import FIRST_PARENT

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "WANDB_ERROR_REPORTING": "false",
}
_PR_SET_PDEATHSIG = 1


def die_with_parent(how: signal.Signals, parent: int = FIRST_PARENT) -> None:
    """Arrange for this process to get the signal `how` when its parent ends, or if it has."""
    if sys.platform != "linux":
        threading.Thread(target=_watch_parent, args=(parent, how), daemon=True).start()
        return
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how))
    if os.getppid() != parent:
        os.kill(os.getpid(), how)


def _watch_parent(parent: int, how: signal.Signals) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), how)


def end_quickly() -> None:
    """For a program whose work is done: Python would search all of torch for garbage at exit."""
    gc.freeze()


def unwind_on_signals() -> None:
    """Treat SIGTERM and SIGUSR1 as Ctrl-C, so that children are stopped and waited for."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.default_int_handler)


def start_child(
    command: Sequence[str], environment: Mapping[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """On Linux the child gets SIGTERM if this process is killed: the request survives exec."""
    if sys.platform == "linux":
        options["preexec_fn"] = partial(die_with_parent, signal.SIGTERM, os.getpid())
    return subprocess.Popen(command, env={**os.environ, **environment}, **options)


def descendants(child: subprocess.Popen[bytes]) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        if child.returncode is None:
            return psutil.Process(child.pid).children(recursive=True)
    return []


def kill_tree(child: subprocess.Popen[bytes]) -> None:
    for process in descendants(child):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    child.kill()
    child.wait()


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


Relay = Callable[[str], None]


def run_child(
    command: Sequence[str], environment: Mapping[str, str], cwd: Path, relay: Relay | None = None
) -> int:
    """Run a command to its end. If interrupted, stop it, and wait while its children save.

    With `relay`, it has a session of its own, and each line of its output goes there.
    """
    relayed = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    with start_child(command, environment, cwd=cwd, **(relayed if relay else {})) as child:
        arguments = (_relay_lines, child.stdout, relay)
        reader = threading.Thread(target=contextvars.copy_context().run, args=arguments)
        try:
            reader.start()
            return child.wait()
        except BaseException:
            family = descendants(child)
            child.terminate()
            child.wait()
            while any(map(is_alive, family)):
                time.sleep(0.05)
            raise
        finally:
            reader.join()


def _relay_lines(output: IO[bytes] | None, relay: Relay | None) -> None:
    if output and relay:
        for line in output:
            relay(line.decode(errors="replace").rstrip())
