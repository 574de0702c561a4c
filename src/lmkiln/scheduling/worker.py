"""`lmkiln schedule`: register the deployment, and work for its pool until stopped.

The worker takes one run at a time, outlasts its server, and lets its run save before it stops.
"""

import asyncio
import hashlib
import os
import re
import secrets
import select
import signal
import socket
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

import psutil
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.states import Crashed, Failed
from prefect.workers.process import ProcessWorker

from lmkiln.console import printable, say, warn
from lmkiln.errors import LmkilnError
from lmkiln.processes import is_alive
from lmkiln.scheduling import deployment, failures, submissions
from lmkiln.scheduling.outcome import show_cause
from lmkiln.scheduling.parameters import check_names, check_values
from lmkiln.scheduling.server import OwnServer, default_ui
from lmkiln.scheduling.tasks import WORKER_VARIABLE
from lmkiln.scheduling.text import plain
from lmkiln.storage.remote import without_secrets

POLL_SECONDS = 2


def serve(
    root: Path, server: OwnServer | None, pool: str | None, cron: str | None, timezone: str
) -> None:
    schedule = None if cron is None else deployment.cron_schedule(cron, timezone)
    if pool is not None and (not re.fullmatch(r"\w[\w.-]*", pool) or pool.startswith("prefect")):
        raise LmkilnError(
            f"--pool is {pool}. Choose a plain word that does not begin with prefect."
        )
    place = hashlib.sha256(f"{socket.gethostname()}:{root}".encode()).hexdigest()[:6]
    own_name = "ws-" + re.sub(r"[^\w.-]+", "-", f"{root.name}-{place}")
    name = pool or own_name
    os.environ[deployment.WORKSPACE_VARIABLE] = str(root)
    settings = get_current_settings()
    try:
        if server:
            say("Starting a Prefect server.")
            server.start()
        else:
            say(f"Using the Prefect server at {without_secrets(settings.api.url or '')}.")
        with deployment.client() as api:
            identity = deployment.register(api, root, name, schedule)
            online = filter(submissions.is_online, api.read_workers_for_work_pool(name))
            if all(other.name.startswith(own_name) for other in online):
                deployment.drop_missed_runs(api, identity)
            deployment.resume(api, identity)
            when = deployment.describe_schedules(api, identity)
        say(f"Serving {deployment.FLOW}/{name}. Runs start {when}. Ctrl-C stops.")
        # Flows print links too.
        ui = os.environ["PREFECT_UI_URL"] = without_secrets(default_ui(settings.ui_url or ""))
        say(f"The UI is at {ui}/deployments/deployment/{identity}")
        # A new name at each start, or its heartbeats would hide that the last worker's run died.
        with suppress(KeyboardInterrupt):  # from a signal that comes before it takes them over
            work(name, f"{own_name}-{secrets.token_hex(3)}", server)
        if not (pool or server):  # the server stays up, and nobody else serves this deployment
            with deployment.client() as api:
                deployment.pause(api, identity)
    finally:
        if server:
            server.stop()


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
    queue: set[UUID | None] = set()
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            if server:
                server.revive()
            await worker.sync_with_backend()
            queue = await _check_queue(worker, queue)
            if worker.limiter.available_tokens:
                for run_id in taken:
                    await _close_if_unreported(worker, run_id)
                taken = [run.id for run in await worker.get_and_submit_flow_runs()] if queue else []
            reachable = True
        except Exception as error:
            if failures.is_refusal(error) and worker.limiter.available_tokens:
                raise
            if reachable:
                why = failures.reason(error)
                warn(f"Cannot reach the Prefect server ({why}). Training goes on.")
            reachable = False


async def _check_queue(worker: ProcessWorker, checked: set[UUID | None]) -> set[UUID | None]:
    """Check the runs that have newly fallen due. Returns the states of all that wait to start.

    Even a busy worker must ask for them, or its deployment shows as Not Ready.
    """
    pool, now = worker.work_pool.name, datetime.now(UTC)
    due = await worker.client.get_scheduled_flow_runs_for_work_pool(pool, scheduled_before=now)
    return {
        run.state_id
        for run in (x.flow_run for x in due)
        if run.state_id in checked or await _admit(worker, run)
    }


async def _admit(worker: ProcessWorker, run: FlowRun) -> bool:
    """Fail a run whose parameters are wrong in every workspace. Returns whether it stays."""
    with suppress(Exception):  # the flow checks again, and no single run may block the queue
        own = await worker.client.read_deployment_by_name(
            f"{deployment.FLOW}/{worker.work_pool.name}"
        )
        try:
            if run.deployment_id == own.id:
                schema = own.parameter_openapi_schema or {}
                check_names(run.parameters, schema.get("properties", run.parameters))
                check_values(run.parameters)
        except LmkilnError as error:
            await asyncio.to_thread(_refuse, run, plain(str(error)))
            return False
    return True


def _refuse(run: FlowRun, cause: str) -> None:
    warn(printable(f"The run {run.name} is refused. {cause}"))
    with get_client(sync_client=True) as api:
        show_cause(api, run, Failed(message=cause))
        api.set_flow_run_state(run.id, Failed(message=cause))


async def _close_if_unreported(worker: ProcessWorker, run_id: UUID) -> None:
    """Mark as crashed a run that ended here while the server was down, and so shows as running."""
    with suppress(ObjectNotFound):
        run = await worker.client.read_flow_run(run_id)
        if submissions.is_claimed(run) and submissions.worker_of(run) == worker.name:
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
