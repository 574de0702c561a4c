"""A Prefect worker that takes one run at a time, outlasts its server, and stops its run cleanly."""

import asyncio
import os
import select
import signal
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

import psutil
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed
from prefect.workers.process import ProcessWorker

from lmkiln.console import warn
from lmkiln.processes import is_alive
from lmkiln.scheduling import failures, heartbeats
from lmkiln.scheduling.server import OwnServer
from lmkiln.scheduling.tasks import WORKER_VARIABLE

POLL_SECONDS = 2


def work(pool: str, name: str, server: OwnServer | None) -> None:
    """Take the pool's runs until a signal comes, or the server refuses this worker."""
    os.environ[WORKER_VARIABLE] = str(os.getpid())
    try:
        with failures.explained():
            asyncio.run(_work(pool, name, server))
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # both the shell and the kernel send one


async def _work(pool: str, name: str, server: OwnServer | None) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        loop.add_signal_handler(number, stop.set)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGHUP, _hang_up, stop)
    async with ProcessWorker(pool, name=name, limit=1, prefetch_seconds=0) as worker:
        polling = asyncio.create_task(_keep_polling(worker, server))
        stopping = asyncio.create_task(stop.wait())
        done, _ = await asyncio.wait((polling, stopping), return_when=asyncio.FIRST_COMPLETED)
        polling.cancel()
        stopping.cancel()
        await _stop_flows(worker, server)
    if polling in done:
        polling.result()


def _hang_up(stop: asyncio.Event) -> None:
    """Stop, and discard output that has nowhere to go: on a failed write Prefect ends the run."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLHUP | select.POLLERR)
    with Path(os.devnull).open("wb") as nowhere:
        for descriptor, _ in outputs.poll(0):
            os.dup2(nowhere.fileno(), descriptor)
    stop.set()


async def _keep_polling(worker: ProcessWorker, server: OwnServer | None) -> None:
    """Send heartbeats and take runs. Prefect's own loops end, with the run, if the server does."""
    reachable = True
    taken: list[UUID] = []
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            if server:
                server.revive()
            await worker.sync_with_backend()
            if worker.limiter.available_tokens:
                for run_id in taken:
                    await _close_if_unreported(worker, run_id)
                taken = [run.id for run in await worker.get_and_submit_flow_runs()]
            else:  # a deployment whose pool nobody asks for runs shows as Not Ready
                await worker.client.get_scheduled_flow_runs_for_work_pool(
                    worker.work_pool.name, scheduled_before=datetime.now(UTC)
                )
            reachable = True
        except Exception as error:
            if failures.is_refusal(error) and worker.limiter.available_tokens:
                raise
            if reachable:
                why = failures.reason(error)
                warn(f"Cannot reach the Prefect server ({why}). Training goes on.")
            reachable = False


async def _close_if_unreported(worker: ProcessWorker, run_id: UUID) -> None:
    """Mark as crashed a run that ended here while the server was down, and so shows as running."""
    with suppress(ObjectNotFound):
        run = await worker.client.read_flow_run(run_id)
        if heartbeats.is_claimed(run) and heartbeats.worker_of(run) == worker.name:
            message = "It ended while its worker could not reach the server."
            await worker.client.set_flow_run_state(run_id, Crashed(message=message))


async def _stop_flows(worker: ProcessWorker, server: OwnServer | None) -> None:
    """Send each flow SIGTERM, as a cancellation does, and wait while training saves."""
    spared = server.process.pid if server and server.process else None
    family: set[psutil.Process] = set()
    while True:  # a run that has only been claimed has no process yet
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                if child.pid != spared and child not in family:
                    family |= {child, *child.children(recursive=True)}
                    child.terminate()
        if worker.limiter.available_tokens and not any(map(is_alive, family)):
            return
        await asyncio.sleep(0.1)
