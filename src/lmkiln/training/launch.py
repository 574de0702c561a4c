"""Run the ranks under torchrun: stop them on a signal, and restart them if they die or hang."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lmkiln.console import warn
from lmkiln.errors import LmkilnError, Stopped, Transient
from lmkiln.hardware.host import cores
from lmkiln.processes import kill_tree, start_child
from lmkiln.training import worker
from lmkiln.training.control import STOP_SIGNALS, Control
from lmkiln.training.job import Job

POLL_SECONDS = 0.05


def launch(job: Job, on_stop: Callable[[], object] = lambda: None) -> None:
    """Train to the end, or raise `Stopped` or an error. `on_stop` is called as a signal arrives."""
    with _stop_requests(on_stop) as signals:
        for attempt in range(job.checkpoint.restarts + 1):
            with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
                control = Control(Path(folder))
                if not (failure := _attempt(job, attempt, control, signals)):
                    return
                if control.out_of_memory.exists() and job.nodes.count == 1:
                    job = job.model_copy(update={"plan": job.plan.leaner() or job.plan})
            if attempt < job.checkpoint.restarts:
                warn(f"Training {failure}. Restarting from the last checkpoint.")
    raise Transient(
        f"Training {failure}, and checkpoint.restarts ({job.checkpoint.restarts}) is used up. "
        "Its checkpoints are kept: the same command resumes."
    )


@contextmanager
def _stop_requests(on_stop: Callable[[], object]) -> Iterator[list[int]]:
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        on_stop()

    before = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _attempt(job: Job, attempt: int, control: Control, signals: list[int]) -> str | None:
    """One torchrun. Returns how it failed, if a restart may help."""
    control.job.write_text(job.model_dump_json(), encoding="utf-8")
    environment = {"OMP_NUM_THREADS": str(max(1, cores() // job.plan.processes))}
    if job.nodes.count == 1:
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    # Held back, because torchrun buries a rank's one-line refusal under its own traceback.
    errors = control.folder / "stderr"
    with errors.open("wb") as stderr:
        # In a session of its own: on Ctrl-C, torchrun would give the ranks only 30 s to save.
        command = _command(job, attempt, control)
        torchrun = start_child(command, environment, stderr=stderr, start_new_session=True)
    try:
        hung = _watch(torchrun, control, signals, job.checkpoint.hang_seconds)
    finally:
        kill_tree(torchrun)

    if control.refusal.exists():
        raise LmkilnError(control.refusal.read_text(encoding="utf-8"))
    if control.stopped.exists():
        raise Stopped(control.stopped.read_text(encoding="utf-8"))
    if signals and torchrun.returncode:
        raise Stopped("Stopped. The same command resumes from the last checkpoint.")
    sys.stderr.write(errors.read_text(errors="replace"))
    if hung:
        return f"made no progress for checkpoint.hang_seconds ({job.checkpoint.hang_seconds:g})"
    return (
        f"failed: torchrun ended with code {torchrun.returncode}" if torchrun.returncode else None
    )


def _watch(
    torchrun: subprocess.Popen[bytes], control: Control, signals: list[int], patience: float
) -> bool:
    """Wait for torchrun to end, or until it should be killed. Returns whether it hung."""
    control.heartbeat.touch()
    beat, heard = 0, time.monotonic()
    while torchrun.poll() is None:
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
        *("-m", worker.__name__, os.fspath(control.folder)),
    ]
