"""The machines of a run: which one this is, and how they wait for each other."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from pydantic import ValidationError

from lmkiln.config import Config
from lmkiln.console import duration, say
from lmkiln.distributed import network
from lmkiln.errors import LmkilnError

POLL_SECONDS = 0.1
ROLL_CALL_POLLS = 10  # a node that has not reported for this long has left
REMIND_SECONDS = 60
STORE_TIMEOUT = timedelta(seconds=5)
VARIABLES = {
    "count": "NNODES",
    "index": "NODE_RANK",
    "address": "MASTER_ADDR",
    "port": "MASTER_PORT",
}


class Nodes(Config):
    count: int = 1
    index: int = 0
    address: str = ""  # of node 0
    port: int = 29500


class Meeting(NamedTuple):
    attempt: int  # node 0's
    interface: str | None = None  # of this node, on which the others can reach it


def node_count() -> int:
    """Return NNODES, which is all that a forecast needs."""
    if not (text := os.environ.get("NNODES") or "1").strip().isdecimal() or not int(text):
        raise LmkilnError(f"NNODES is {text!r}, and should be a number, 1 or more.")
    return int(text)


def nodes_from_environment() -> Nodes:
    if node_count() == 1:
        return Nodes()
    given = {key: os.environ[name] for key, name in VARIABLES.items() if os.environ.get(name)}
    try:
        nodes = Nodes.model_validate(given, strict=False)
    except ValidationError as error:
        name = VARIABLES[str(error.errors()[0]["loc"][0])]
        raise LmkilnError(f"{name} is {os.environ[name]!r}, and should be a number.") from None
    if "index" not in given or not 0 <= nodes.index < nodes.count or not nodes.address:
        raise LmkilnError(
            f"NNODES is {nodes.count}, so set NODE_RANK to this node's number, counted from 0, "
            "and MASTER_ADDR to the address of node 0."
        )
    network.require_named_interfaces()
    return nodes.model_copy(update={"address": nodes.address.strip("[]")})  # as IPv6 is in URLs


def meet(nodes: Nodes, attempt: int, give_up: Callable[[], bool]) -> Meeting | None:
    """Wait until every node is ready. Returns None if `give_up` came first.

    One node may still be downloading when the others are ready. If they waited in torchrun, that
    would count as a hang, and their restarts would take them to different ports.
    """
    started = time.monotonic()
    said_at = started + 1 - REMIND_SECONDS

    def keep_waiting(whom: str) -> bool:
        nonlocal said_at
        time.sleep(POLL_SECONDS)
        if (now := time.monotonic()) - said_at >= REMIND_SECONDS:
            said_at, where = now, f"{nodes.address}:{nodes.port}"
            say(f"Waiting for {whom} at {where}; {duration(now - started)} so far.")
        return not give_up()

    return _join(nodes, keep_waiting) if nodes.index else _host(nodes, attempt, keep_waiting)


def _store(address: str, port: int, **options: Any) -> Any:
    """Open a TCPStore. Its errors are RuntimeErrors."""
    import torch.distributed as dist  # here, so that a run on one node starts without torch

    return dist.TCPStore(address, port, timeout=STORE_TIMEOUT, **options)  # type: ignore[attr-defined]


def _host(nodes: Nodes, attempt: int, keep_waiting: Callable[[str], bool]) -> Meeting | None:
    """Serve a store until the others have reported in it. It then frees the port for torchrun."""
    listener = _listen(nodes).detach()  # by itself, the store would listen on every interface
    store = _store("127.0.0.1", nodes.port, is_master=True, master_listen_fd=listener)
    try:
        _require_same_count(store, nodes)
        absent = others = [str(index) for index in range(1, nodes.count)]
        while absent:
            if not all(keep_waiting(f"node {', '.join(absent)}") for _ in range(ROLL_CALL_POLLS)):
                return None
            absent = [index for index in others if not store.delete_key(index)]
            _require_same_count(store, nodes)
        # Not the route to MASTER_ADDR: here, that name may resolve to loopback.
        own = network.address_towards(store.get(f"{index} address").decode() for index in others)
        store.set("0 address", own)
        store.set("attempt", str(attempt))
        with suppress(RuntimeError):  # a node has just left: torchrun will miss it, and restart
            store.wait([f"{index} started" for index in others])
        return Meeting(attempt, network.interface_with(own))
    finally:
        del store  # it has no close(), and torch's import keeps this frame alive


def _require_same_count(store: Any, nodes: Nodes) -> None:
    if int(store.compare_set("nodes", "", str(nodes.count))) != nodes.count:
        store.set("mismatch", "")
    if store.check(["mismatch"]):
        raise LmkilnError("The nodes differ in NNODES. Set it alike on all.")


def _listen(nodes: Nodes) -> socket.socket:
    """Listen on loopback if node 0 is `localhost`, and otherwise on every interface.

    Binding to MASTER_ADDR would not do: on node 0, its own name may resolve to loopback.
    """
    host = "127.0.0.1" if nodes.address in ("127.0.0.1", "localhost") else ""
    both = not host and socket.has_dualstack_ipv6()
    try:
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server((host, nodes.port), family=family, dualstack_ipv6=both)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise LmkilnError(f"Cannot listen on MASTER_PORT ({nodes.port}): {reason}.") from None


def _join(nodes: Nodes, keep_waiting: Callable[[str], bool]) -> Meeting | None:
    while keep_waiting("node 0"):
        with suppress(OSError, RuntimeError):  # node 0 is not up yet, or has left
            # The store would log a stack trace for each connection that fails.
            with socket.create_connection((nodes.address, nodes.port), 5) as connection:
                own = connection.getsockname()[0]
            store = _store(nodes.address, nodes.port)
            store.set(f"{nodes.index} address", own)
            while not store.check(["attempt"]):
                _require_same_count(store, nodes)
                store.set(str(nodes.index), "ready")
                if not keep_waiting("the other nodes"):
                    return None
            attempt = int(store.get("attempt"))
            if network.is_loopback(own):  # on node 0's machine, which a third node may not be
                own = store.get("0 address").decode()
            store.set(f"{nodes.index} started", "")
            return Meeting(attempt, network.interface_with(own))
    return None
