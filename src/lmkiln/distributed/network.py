"""Which network interface gloo should listen on.

Left to itself, it takes the address that the host's name resolves to. On Debian and Ubuntu that is
127.0.1.1, which no other machine can reach.
"""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address

import psutil

from lmkiln.errors import LmkilnError

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def address_towards(peers: Iterable[str]) -> str:
    """Return this machine's address on the route to the peers, or "" if there is no route.

    A peer on loopback counts only if all are.
    """
    for peer in sorted(peers, key=is_loopback):
        family = socket.AF_INET6 if ":" in peer else socket.AF_INET
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 1))  # which chooses a route, and sends nothing
            return str(probe.getsockname()[0])
    return ""


def is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback


def interface_with(address: str) -> str | None:
    for name, owned in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address for each in owned):
            return str(name)
    return None


def require_named_interfaces() -> None:
    """Refuse a user's choice that gloo would fail on, while the other nodes waited."""
    present = psutil.net_if_addrs()
    for name in filter(None, os.environ.get(INTERFACE_VARIABLE, "").split(",")):
        if name not in present:
            raise LmkilnError(
                f"{INTERFACE_VARIABLE} names {name}, and this machine has only "
                f"{', '.join(present)}. Unset it to use the one that leads to the other nodes."
            )
