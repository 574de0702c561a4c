"""Register the deployment, and work for its pool until stopped."""

import asyncio
import hashlib
import os
import re
import signal
import socket
from contextlib import suppress
from pathlib import Path

import psutil
from prefect.settings import get_current_settings
from prefect.workers.process import ProcessWorker

from lmkiln.console import say, warn
from lmkiln.errors import LmkilnError
from lmkiln.pipeline.remote import without_secrets
from lmkiln.processes import is_alive
from lmkiln.scheduling import deployment
from lmkiln.scheduling.server import OwnServer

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
    try:
        if server:
            say("Starting a Prefect server.")
            server.start()
        with deployment.client() as api:
            # A machine that only joins a pool leaves its schedule as it is.
            joined = deployment.find(api, name) if pool and not schedule else None
            identity = joined or deployment.register(api, root, name, schedule)
        when = f"at {cron} ({timezone}), and by hand" if cron else "by hand"
        ui = without_secrets(get_current_settings().ui_url or "")
        say(f"Serving {deployment.FLOW}/{name}. Runs start {when}. Ctrl-C stops.")
        say(f"The UI is at {ui}/deployments/deployment/{identity}")
        asyncio.run(_work(name, own_name, server))
        if schedule and not pool:  # or runs that nobody serves would pile up
            with deployment.client() as api:
                deployment.register(api, root, name, None)
    finally:
        if server:
            server.stop()


async def _work(pool: str, name: str, server: OwnServer | None) -> None:
    """Prefect's own loops give up when the server does, and take the running flow with them."""
    stop, reachable = asyncio.Event(), True
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with ProcessWorker(pool, name=name, limit=1, prefetch_seconds=0) as worker:
        while not stop.is_set():
            polling = asyncio.create_task(_poll(worker, server, reachable))
            stopping = asyncio.create_task(stop.wait())
            await asyncio.wait((polling, stopping), return_when=asyncio.FIRST_COMPLETED)
            reachable = polling.result() if polling.done() else reachable
            polling.cancel()
            stopping.cancel()
        await _stop_flows(server)


async def _poll(worker: ProcessWorker, server: OwnServer | None, was_reachable: bool) -> bool:
    await asyncio.sleep(POLL_SECONDS)
    try:
        if server:
            server.revive()
        await worker.sync_with_backend()
        if worker.limiter.available_tokens:
            await worker.get_and_submit_flow_runs()
    except Exception as error:
        if was_reachable:
            warn(f"Cannot reach the Prefect server ({type(error).__name__}). Training goes on.")
        return False
    return True


async def _stop_flows(server: OwnServer | None) -> None:
    """Ask as a cancellation does, and wait while training saves."""
    spared = server.process.pid if server and server.process else None
    family = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if child.pid != spared:
                family += [child, *child.children(recursive=True)]
                child.terminate()
    while any(map(is_alive, family)):
        await asyncio.sleep(0.1)
