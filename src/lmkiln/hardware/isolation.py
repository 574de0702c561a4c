"""Run work in processes of its own, so that a crash, a hang or a full GPU costs only that work."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal, TypeVar

import psutil

from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import is_out_of_memory, joined
from lmkiln.plugins.plugin import describe_error
from lmkiln.processes import die_with_parent, setting_variable, watch_parent
from lmkiln.signals import stop_signals

T = TypeVar("T")
FailureKind = Literal["out of memory", "failed", "hung", "wrong"]
FORKS = sys.platform == "linux"


class Failure(Exception):
    """Why isolated work gave no result. The work may raise one itself."""

    def __init__(self, kind: FailureKind, reason: str) -> None:
        super().__init__(kind, reason)
        self.kind, self.reason = kind, reason


_copies: list[tuple[BaseProcess, Connection]] = []  # of this process, by `forking_from_here`


def run_isolated(work: Callable[[Rank], T], plan: Plan, deadline: float) -> list[T]:
    """Run the work in a process for each rank, and return their results or raise `Failure`.

    `work` must pickle. No process survives. On Linux the processes are forked from one that has
    imported torch and done nothing with it: neither CUDA nor OpenMP's threads survive a fork.
    """
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
        request = work, plan, deadline, Path(folder)
        if _copies and _copies[-1][0].is_alive():
            copy, line = _copies[-1]
            line.send(request)
            answer: list[list[T]] = _collect({line: copy}, None, Path(folder, "output"))
            return answer[0]
        # Trials are killed, so the tracker cleans up after them. It would warn each time.
        with setting_variable("PYTHONWARNINGS", "ignore:resource_tracker"):
            resource_tracker.ensure_running()
        multiprocessing.set_forkserver_preload(["__main__", __name__])
        return _run_ranks("forkserver" if FORKS else "spawn", *request)


@contextmanager
def forking_from_here(is_unused: bool) -> Iterator[None]:
    """Fork the block's isolated work from a copy of this process, to save importing torch again.

    That is safe only if torch `is_unused`: it has computed nothing, and not been asked about GPUs.
    """
    if not (FORKS and is_unused):
        yield
        return
    line, far_end = multiprocessing.Pipe()
    copy = multiprocessing.get_context("fork").Process(target=_serve, args=(far_end, os.getpid()))
    copy.start()
    far_end.close()
    _copies.append((copy, line))
    try:
        yield
    finally:
        _copies.pop()
        copy.kill()  # any ranks end with it
        copy.join()
        line.close()


def _serve(line: Connection, parent: int) -> None:
    die_with_parent(signal.SIGKILL, parent)
    for number in stop_signals():
        signal.signal(number, signal.SIG_DFL)
    while True:
        try:
            line.send(_run_ranks("fork", *line.recv()))
        except Failure as failure:
            line.send(failure)


def _run_ranks(
    method: str, work: Callable[[Rank], T], plan: Plan, deadline: float, folder: Path
) -> list[T]:
    context: Any = multiprocessing.get_context(method)
    children: dict[Connection, BaseProcess] = {}
    try:
        for index in range(plan.processes):
            reader, writer = context.Pipe(duplex=False)
            arguments = work, plan, index, folder, writer, os.getpid()
            child = context.Process(target=_child, args=arguments)
            child.start()
            writer.close()
            children[reader] = child
        return _collect(children, deadline, folder / "output")
    finally:
        for reader, process in children.items():
            process.kill()
            process.join()
            reader.close()


def bytes_saved_by_fork(plan: Plan) -> int:
    """Return the memory that this process saved by being forked, to add to a measurement.

    A forked process is not charged for the pages of libraries that only the import touched.
    """
    if plan.device != "cpu" or not FORKS:
        return 0
    mine, server = (
        {area.path: area.rss for area in psutil.Process(pid).memory_maps() if area.path[0] == "/"}
        for pid in (os.getpid(), os.getppid())
    )
    return sum(max(0, n_bytes - mine.get(path, 0)) for path, n_bytes in server.items())


def _collect(
    children: dict[Connection, BaseProcess], deadline: float | None, output: Path
) -> list[T]:
    results: dict[Connection, T] = {}
    start = time.monotonic()
    while waiting := [reader for reader in children if reader not in results]:
        ready = wait(waiting, deadline and max(0, start + deadline - time.monotonic()))
        if not ready:
            raise Failure("hung", f"no answer within {deadline:.0f} s")
        for reader in (reader for reader in waiting if reader in ready):
            try:
                result = reader.recv()
            except EOFError:
                raise _death(children[reader], output) from None
            if isinstance(result, Failure):
                raise result
            results[reader] = result
    return [results[reader] for reader in children]


def _death(child: BaseProcess, output: Path) -> Failure:
    child.join()
    code = child.exitcode or 0
    if code == -signal.SIGKILL:
        return Failure("out of memory", "killed by the system")
    ending = signal.Signals(-code).name if code < 0 else f"exit code {code}"
    said = output.read_text(errors="replace").strip().splitlines() if output.exists() else []
    return Failure("failed", ": ".join([f"crashed with {ending}", *said[-1:]]))


def _child(
    work: Callable[[Rank], object],
    plan: Plan,
    index: int,
    folder: Path,
    answer: Connection,
    owner: int,
) -> None:
    watch_parent(signal.SIGKILL, owner)  # not its parent, if a fork server started it
    gc.freeze()  # as in a rank that trains: garbage is collected often, but not among the imports
    gc.set_threshold(700)
    with (folder / "output").open("ab") as output:  # libraries print at length as they fail
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        with joined(plan, index, folder / "meeting") as rank:
            result = work(rank)
    except Failure as failure:
        result = failure
    except Exception as error:
        said = describe_error(error) or f"{type(error).__name__}: {error}"
        reason = " ".join(said.split())[:300]
        result = Failure("out of memory" if is_out_of_memory(error) else "failed", reason)
    answer.send(result)
    threading.Event().wait()  # leaving now would make the other ranks fail, and hide the cause
