"""Child processes that neither outlive their parent nor report home."""

import ctypes
import gc
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from lmkiln import FIRST_PARENT

if TYPE_CHECKING:
    from concurrent.futures import ProcessPoolExecutor

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "WANDB_ERROR_REPORTING": "false",
}
POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


def die_with_parent(how: signal.Signals, parent: int = FIRST_PARENT) -> None:
    """Arrange for this process to get the signal `how` when its parent ends, or if it has."""
    if sys.platform != "linux":
        watch_parent(how, parent)
        return
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how))
    if os.getppid() != parent:
        os.kill(os.getpid(), how)


def watch_parent(how: signal.Signals, parent: int = FIRST_PARENT, grace: float = 0) -> None:
    """Start a thread that sends this process a signal `grace` seconds after `parent` ends."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while is_alive(process):
                time.sleep(0.5)
        time.sleep(grace)
        os.kill(os.getpid(), how)

    threading.Thread(target=watch, daemon=True).start()


def worker_pool(workers: int, prepare: Callable[[], object] = int) -> "ProcessPoolExecutor":
    """Return a pool whose processes start when there is work, `prepare`, and end with this one."""
    from concurrent.futures import ProcessPoolExecutor  # slow to import
    from multiprocessing import get_context

    return ProcessPoolExecutor(workers, get_context("spawn"), _start_worker, (os.getpid(), prepare))


def _start_worker(parent: int, prepare: Callable[[], object]) -> None:
    die_with_parent(signal.SIGKILL, parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it
    prepare()


@contextmanager
def setting_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for the block."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def end_quickly() -> None:
    """Speed up the exit that follows. Python still runs its exit handlers and closes its files."""
    gc.freeze()  # or it would search all of torch for garbage
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        # C runs the last handler first: flush, and leave before torch's destructors.
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def start_child(
    command: Sequence[str],
    environment: Mapping[str, str],
    *,
    ignoring: Sequence[signal.Signals] = (),
    outlives: bool = False,
    **options: Any,
) -> subprocess.Popen[bytes]:
    """Start a process that ignores some signals from its first instruction.

    Unless it `outlives` this process, on Linux it gets SIGTERM when this one is killed.
    """
    parent, follows = os.getpid(), sys.platform == "linux" and not outlives

    def prepare() -> None:  # both requests survive exec
        for number in ignoring:
            signal.signal(number, signal.SIG_IGN)
        if follows:
            die_with_parent(signal.SIGTERM, parent)

    options["preexec_fn"] = prepare if ignoring or follows else None
    return subprocess.Popen(command, env={**os.environ, **environment}, **options)


def identity(pid: int) -> list[float] | None:
    """Tell a process from a later one with its id."""
    with suppress(psutil.Error):
        if is_alive(process := psutil.Process(pid)):
            return [pid, round(process.create_time() - psutil.boot_time(), 1)]
    return None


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
    """Run a command to its end, as a `Child`."""
    with closing(
        Child(command, environment, relay, cwd=cwd, start_new_session=bool(relay))
    ) as child:
        child.watch()
        return child.process.returncode


class Child:
    """A process that is stopped when the wait for it is interrupted.

    With `relay`, each line of its output goes there. The pipe is never read to its end, since a
    grandchild may hold it open.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        relay: Relay | None = None,
        **options: Any,
    ) -> None:
        pipes: dict[str, Any] = (
            {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if relay else {}
        )
        self.process = start_child(command, environment, **(options | pipes))
        self._pipes = [self.process.stdout.fileno()] if self.process.stdout else []
        self._relay, self._rest = relay, b""

    def watch(self, tick: Callable[[], object] = lambda: None, answer: int | None = None) -> None:
        """Wait until it ends, or the descriptor `answer` can be read.

        `tick` is called several times a second. If that or a signal raises, the process is stopped,
        and the wait goes on while its children save.
        """
        process, noted_at = self.process, time.monotonic()
        family: list[psutil.Process] = []
        answers = [] if answer is None else [answer]
        try:
            while process.poll() is None and not self._listen(answers):
                if time.monotonic() - noted_at >= 1:
                    # In advance: a signal sent to all kills the child first, and orphans them.
                    noted, noted_at = descendants(process), time.monotonic()
                    family = noted if process.poll() is None else family
                tick()
            while (process.poll() or 0) < 0 and any(map(is_alive, family)):
                self._listen([])
        except BaseException:
            family += descendants(process)
            process.terminate()
            while process.poll() is None or any(map(is_alive, family)):
                self._listen([])
            raise
        finally:
            while self._pipes and select.select(self._pipes, [], [], 0)[0]:
                self._listen([])
            self._pass_on(b"\n" if self._rest else b"")

    def _listen(self, answers: list[int]) -> bool:
        """Relay what comes within a moment. Returns whether there is an answer."""
        ready = select.select(self._pipes + answers, [], [], POLL_SECONDS)[0]
        for pipe in set(ready) & set(self._pipes):
            if not (came := os.read(pipe, 2**16)):
                self._pipes.clear()
            self._pass_on(came)
        return bool(set(ready) & set(answers))

    def _pass_on(self, came: bytes) -> None:
        *lines, self._rest = (self._rest + came).split(b"\n")
        for line in lines:
            if self._relay:
                self._relay(line.decode(errors="replace").rstrip())

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()
        if self.process.stdout:
            self.process.stdout.close()
