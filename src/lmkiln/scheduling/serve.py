"""Register the deployment, and work for its pool until stopped."""

import hashlib
import os
import re
import secrets
import socket
from contextlib import suppress
from pathlib import Path

from prefect.settings import get_current_settings

from lmkiln.console import say
from lmkiln.errors import LmkilnError
from lmkiln.scheduling import deployment, heartbeats, schedules, worker
from lmkiln.scheduling.server import OwnServer
from lmkiln.storage.remote import without_secrets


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
            online = filter(heartbeats.is_online, api.read_workers_for_work_pool(name))
            if all(other.name.startswith(own_name) for other in online):
                schedules.drop_missed_runs(api, identity)
            schedules.resume(api, identity)
            when = schedules.describe(api, identity)
        say(f"Serving {deployment.FLOW}/{name}. Runs start {when}. Ctrl-C stops.")
        ui = without_secrets(settings.ui_url or "")
        say(f"The UI is at {ui}/deployments/deployment/{identity}")
        # A new name at each start, or its heartbeats would vouch for a run that died with the last.
        with suppress(KeyboardInterrupt):  # from a signal that comes before it takes them over
            worker.work(name, f"{own_name}-{secrets.token_hex(3)}", server)
        if not (pool or server):  # the server stays up, and nobody else serves this deployment
            with deployment.client() as api:
                schedules.pause(api, identity)
    finally:
        if server:
            server.stop()
