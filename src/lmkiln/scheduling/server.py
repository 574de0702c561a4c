"""The Prefect server: the one that Prefect's settings name, or one of this command's own.

Prefect reads its settings on import, so this module imports it only after they are set.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urljoin

import httpx

from lmkiln.console import warn
from lmkiln.errors import LmkilnError
from lmkiln.processes import kill_tree, start_child
from lmkiln.workspace import dvc, paths

API_VARIABLE = "PREFECT_API_URL"
START_SECONDS = 300


class OwnServer:
    def __init__(self, root: Path, port: int) -> None:
        self.port, self.address = port, f"http://127.0.0.1:{port}"
        self.folder = root / paths.STATE / "prefect"
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        try:
            socket.create_server(("127.0.0.1", self.port)).close()
        except OSError as error:
            raise LmkilnError(
                f"Cannot listen on port {self.port}: {os.strerror(error.errno or 0)}. Choose "
                f"another with --port, or set {API_VARIABLE} if a Prefect server is there."
            ) from None
        settings = {
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(self.folder / "ui"),
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            # By default any page in the user's browser could call it, and so run commands.
            "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{self.address},http://localhost:{self.port}",
        }
        command = [sys.executable, "-m", "prefect", "server", "start", "--host=127.0.0.1"]
        with (log := self.folder / "server.log").open("wb") as output:
            self.process = start_child(
                [*command, f"--port={self.port}"],
                settings,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # on Ctrl-C it must outlast the run that reports to it
            )
        deadline, health = time.monotonic() + START_SECONDS, f"{self.address}/api/health"
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                httpx.get(health, trust_env=False).raise_for_status()
                return
            time.sleep(0.2)
        raise LmkilnError(f"The Prefect server did not start. Its log is {log}.")

    def revive(self) -> None:
        if self.process and self.process.poll() is not None:
            warn("The Prefect server died, and is being started again. Training goes on.")
            self.start()

    def stop(self) -> None:
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(10)
            except subprocess.TimeoutExpired:
                kill_tree(self.process)


def connect(root: Path, port: int, *, shared: bool) -> OwnServer | None:
    """Point this process and its children at a server. Returns it if it is yet to be started."""
    os.environ.update(dvc.environment())
    os.chdir(root)  # Prefect looks for prefect.toml and .env in the working directory
    if _configured_url():
        return None
    if shared:
        raise LmkilnError(
            f"--pool needs a Prefect server that the machines share. Set {API_VARIABLE}, "
            "in the environment or in a Prefect profile."
        )
    if not 1 <= port <= 65535:
        raise LmkilnError(f"--port is {port}, and should be from 1 to 65535.")
    server = OwnServer(root, port)
    server.folder.mkdir(parents=True, exist_ok=True)
    os.environ[API_VARIABLE] = f"{server.address}/api"
    os.environ.setdefault("PREFECT_HOME", str(server.folder))
    from prefect.context import refresh_global_settings_context

    refresh_global_settings_context()  # Prefect read its settings on import
    return server


def default_ui(address: str) -> str:
    """Return the address of the UI that the server prefers.

    Prefect redirects only its front page there. Any other link opens the V1 UI, whose lists close
    as soon as they are clicked.
    """
    with suppress(httpx.HTTPError, ValueError, KeyError, TypeError):  # it may have only one UI
        is_local = httpx.URL(address).host in ("127.0.0.1", "localhost")
        settings = httpx.get(f"{address}/ui-settings", trust_env=not is_local).json()
        return urljoin(address, settings[f"{settings['default_ui']}_base_url"]).rstrip("/")
    return address


def _configured_url() -> str | None:
    """Return the API's URL from the environment, .env, prefect.toml or the active profile."""
    try:
        from prefect.settings import get_current_settings

        return get_current_settings().api.url
    except ValueError as error:  # its text may quote a key
        raise LmkilnError(
            f"Prefect cannot read its settings ({type(error).__name__}). Check its variables, "
            ".env, prefect.toml and profiles.toml. `prefect config view` shows the fault."
        ) from None
