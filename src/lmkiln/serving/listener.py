"""The server's socket, opened before the model is loaded so that a error is quick."""

import ipaddress
import socket

import uvicorn
from fastapi import FastAPI

from lmkiln.console import say
from lmkiln.errors import LmkilnError

CONNECTION_LIMIT = 512


def listen(host: str, port: int, *, protected: bool) -> socket.socket:
    if not protected and not _is_loopback(host):
        raise LmkilnError(
            f"--host {host} can be reached from other machines, so it needs an API key. "
            "Set LMKILN_API_KEY, or give --api-key."
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise LmkilnError(f"Cannot listen on --host {host}, --port {port}: {error}") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def run(app: FastAPI, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    say(f"Serving at {address}/v1")
    say(f"Chat in a browser at {address}/")
    config = uvicorn.Config(
        app, log_level="warning", limit_concurrency=CONNECTION_LIMIT, timeout_graceful_shutdown=2
    )
    uvicorn.Server(config).run([listener])
