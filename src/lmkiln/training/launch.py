"""Run the ranks: stop them on a signal, and restart them if they die or hang.

Several ranks run under torchrun. A single one is started directly, since torchrun starts slowly.
"""

import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import lmkiln
from lmkiln.console import warn
from lmkiln.distributed.network import INTERFACE_VARIABLE
from lmkiln.distributed.nodes import Meeting, meet
from lmkiln.errors import LmkilnError, Stopped, Transient
from lmkiln.hardware.host import cores
from lmkiln.processes import kill_tree, start_child
from lmkiln.signals import deferring_signals
from lmkiln.training import worker
from lmkiln.training.job import Control, Job

POLL_SECONDS = 0.05
PACKAGE = Path(lmkiln.__file__).parent


def launch(
    job: Job, on_stop: Callable[[], object] = lambda: None, library: Path | None = None
) -> None:
    """Train to the end, or raise `Stopped` or an error. `on_stop` is called as a signal arrives.

    The ranks import lmkiln from `library`, if that is given: see `library_copy`.
    """
    with deferring_signals(on_stop) as signals:
        for attempt in range(job.checkpoint.restarts + 1):
            with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
                control = Control(Path(folder))
                if (agreed := _wait_for_nodes(job, attempt, signals)) is None:
                    failure: str | None = "lost a node, which has not come back"
                elif not (failure := _attempt(job, agreed, control, signals, library)):
                    return
                if control.out_of_memory.exists() and job.nodes.count == 1:
                    job = job.model_copy(update={"plan": job.plan.with_less_memory() or job.plan})
                took_no_step = agreed and not control.stepping.exists()
            if attempt < job.checkpoint.restarts:
                warn(f"Training {failure}. Restarting from the last checkpoint.")
                job = _without_untried_compiling(job) if took_no_step else job
    raise Transient(
        f"Training {failure}, and checkpoint.restarts ({job.checkpoint.restarts}) is used up. "
        "Its checkpoints are kept: the same command resumes."
    )


def _without_untried_compiling(job: Job) -> Job:
    """A layout that divides the model between nodes had no trial, and may fail if compiled."""
    offers = [
        x.model_copy(update={"plan": x.plan.but(compile=False)}) if x.plan.divides_model else x
        for x in job.spreads
    ]
    if offers != job.spreads:
        warn("No step was taken, so a layout that divides the model will not be compiled again.")
    return job.model_copy(update={"spreads": offers})


@contextmanager
def library_copy() -> Iterator[Path]:
    """Copy the library, so that a restart runs the code that the run began with.

    By then the original may have been upgraded, or edited for the next experiment.
    """
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
        shutil.copytree(PACKAGE, Path(folder, PACKAGE.name))
        yield Path(folder)


def _wait_for_nodes(job: Job, attempt: int, signals: list[int]) -> Meeting | None:
    """Return what the nodes agree on, or None if a node stays away. The first wait has no limit."""
    if job.nodes.count == 1:
        return Meeting(attempt)
    # The others may take all of hang_seconds to notice a failure.
    deadline = time.monotonic() + (2 * job.checkpoint.hang_seconds if attempt else math.inf)
    agreed = meet(job.nodes, attempt, lambda: bool(signals) or time.monotonic() > deadline)
    if signals:
        raise Stopped("Stopped while waiting for the other nodes.")
    return agreed


def _attempt(
    job: Job, meeting: Meeting, control: Control, signals: list[int], library: Path | None
) -> str | None:
    """Start the ranks once. Returns how it failed, if a restart may help."""
    control.job.write_text(job.model_dump_json(), encoding="utf-8")
    environment = {
        "OMP_NUM_THREADS": str(max(1, cores() // job.plan.processes)),
        # The launcher stops the ranks. torchrun would give them only 30 s to save, or on SIGUSR1
        # kill them. It still handles SIGTERM, by which it learns of the launcher's death.
        "PET_SIGNALS_TO_HANDLE": "SIGTERM",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(job.checkpoint.hang_seconds)),
    }
    if job.is_one_rank:
        environment["LOCAL_RANK"] = "0"
    elif job.nodes.count == 1:
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    if meeting.interface and not os.environ.get(INTERFACE_VARIABLE):
        environment[INTERFACE_VARIABLE] = meeting.interface
    if library:
        folders = (str(library), os.environ.get("PYTHONPATH"))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # Captured, because torchrun would follow a rank's one-line error with its own traceback.
    errors = control.folder / "stderr"
    with errors.open("wb") as stderr:
        child = start_child(
            _command(job, meeting.attempt, control),
            environment,
            ignoring=(signal.SIGINT, signal.SIGHUP, signal.SIGUSR1),
            stderr=stderr,
            start_new_session=True,
        )
    try:
        hung = _watch(child, control, signals, job.checkpoint.hang_seconds)
    finally:
        kill_tree(child)

    if control.refusal.exists():
        raise LmkilnError(control.refusal.read_text(encoding="utf-8"))
    if control.stopped.exists():
        raise Stopped(control.stopped.read_text(encoding="utf-8"))
    if signals and child.returncode:
        raise Stopped("Stopped. The same command resumes from the last checkpoint.")
    said = errors.read_text(errors="replace")
    with suppress(OSError):  # the terminal may have gone
        sys.stderr.write(said.replace(str(library), str(PACKAGE.parent)) if library else said)
    if hung:
        return f"made no progress for checkpoint.hang_seconds ({job.checkpoint.hang_seconds:g})"
    name = "its process" if job.is_one_rank else "torchrun"
    return f"failed: {name} ended with code {child.returncode}" if child.returncode else None


def _watch(
    child: subprocess.Popen[bytes], control: Control, signals: list[int], patience: float
) -> bool:
    """Wait for the child to end, or until it should be killed. Returns whether it hung."""
    control.heartbeat.touch()
    beat, heard = 0, time.monotonic()
    while child.poll() is None:
        if signals:
            control.stop.touch()
            if not control.stepping.exists():
                break
        if (latest := control.heartbeat.stat().st_mtime_ns) != beat:
            beat, heard = latest, time.monotonic()
        if time.monotonic() - heard > patience:
            return True
        time.sleep(POLL_SECONDS)
    return False


def _command(job: Job, attempt: int, control: Control) -> list[str]:
    rank = ["-m", worker.__name__, os.fspath(control.folder)]
    if job.is_one_rank:
        return [sys.executable, "-u", *rank]
    if job.nodes.count == 1:
        # A file store: torchrun's TCP store listens on every interface, even with --standalone.
        rendezvous = [
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
            f"--rdzv-endpoint={control.folder / 'rendezvous'}",
        ]
    else:
        # Static, because c10d ignores --node-rank. A port for each attempt, so that a node which
        # restarts first does not join what remains of the last.
        rendezvous = [
            *(f"--nnodes={job.nodes.count}", f"--node-rank={job.nodes.index}"),
            *(f"--master-addr={job.nodes.address}", f"--master-port={job.nodes.port + attempt}"),
        ]
    return [
        *(sys.executable, "-m", "torch.distributed.run", *rendezvous),
        *(f"--nproc-per-node={job.plan.processes}", f"--log-dir={control.folder / 'logs'}"),
        *rank,
    ]
