"""Nodes that wait for each other, over real sockets: on loopback, and between two hosts."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psutil
import pytest

from lmkiln.distributed.nodes import Nodes, meet, nodes_from_environment
from lmkiln.errors import LmkilnError
from tests.distributed.hosts import IPV4, IPV6, NAMES
from tests.helpers import free_port, require_success, wait_until


@pytest.fixture
def arrive(monkeypatch):
    """Starts a node's wait in a thread. Whoever still waits when the test ends gives up."""
    monkeypatch.setattr("lmkiln.distributed.nodes.POLL_SECONDS", 0.03)
    port, over = free_port(), Event()
    with ThreadPoolExecutor(8) as threads:

        def start(index, count=3, attempt=0, give_up=over.is_set):
            nodes = Nodes(count=count, index=index, address="127.0.0.1", port=port)
            return threads.submit(meet, nodes, attempt, give_up)

        start.port = port
        yield start
        over.set()


def test_all_wait_for_the_last_and_take_node_0s_attempt(arrive, capsys):
    said = []

    def told(words):
        said.append(capsys.readouterr().out)
        return words in "".join(said)

    early = [arrive(1, attempt=0), arrive(0, attempt=2)]
    wait_until(lambda: told("Waiting for node 2 at 127.0.0.1"), "node 0 to say so")
    socket.create_connection(("127.0.0.1", arrive.port)).close()  # as a health check does
    listening = (x for x in psutil.Process().net_connections() if x.status == psutil.CONN_LISTEN)
    assert {x.laddr.ip for x in listening if x.laddr.port == arrive.port} == {"127.0.0.1"}
    assert not any(node.done() for node in early)
    assert [node.result(60).attempt for node in (arrive(2, attempt=1), *early)] == [2, 2, 2]
    socket.create_server(("127.0.0.1", arrive.port)).close()  # it is free for torchrun


def test_a_node_that_has_left_is_waited_for_again(arrive):
    host, polls = arrive(0), iter(range(20))
    assert arrive(1, give_up=lambda: next(polls, None) is None).result(60) is None
    time.sleep(1)  # a roll call passes
    last = arrive(2)
    with pytest.raises(TimeoutError):
        host.result(1)
    assert [node.result(60).attempt for node in (arrive(1), last, host)] == [0, 0, 0]


def test_a_port_in_use_is_refused(arrive):
    with socket.create_server(("127.0.0.1", arrive.port)), pytest.raises(LmkilnError, match="PORT"):
        arrive(0).result(60)


def test_nodes_that_disagree_are_refused(arrive):
    for node in (arrive(1, count=2), arrive(0)):
        with pytest.raises(LmkilnError, match="NNODES"):
            node.result(60)


FIRST_MEETING = """
import gc, socket, sys
from lmkiln.distributed.nodes import Nodes, meet

gc.disable()
meet(Nodes(count=2, address="127.0.0.1", port=(port := int(sys.argv[1]))), 0, lambda: False)
socket.create_server(("127.0.0.1", port))
"""


def test_the_port_is_freed_by_a_process_that_had_not_imported_torch(arrive):
    other = arrive(1, count=2)
    subprocess.run([sys.executable, "-c", FIRST_MEETING, str(arrive.port)], check=True)
    assert other.result(60).attempt == 0


MEETINGS = """
import sys
from lmkiln.distributed.nodes import Nodes, meet

for port, address in enumerate(sys.argv[2:], start=2000):
    nodes = Nodes(count=3, index=int(sys.argv[1]), address=address, port=port)
    print("interface", meet(nodes, 0, lambda: False).interface)
"""


@pytest.mark.slow
def test_each_node_finds_the_interface_that_leads_to_the_others(hosts):
    """Node 1 shares node 0's host, where that host's name means loopback."""
    command, addresses = [sys.executable, "-c", MEETINGS], (NAMES[0], IPV4[0], IPV6[0])
    nodes = [
        subprocess.Popen([*host.within(), *command, index, *addresses], stdout=subprocess.PIPE)
        for index, host in zip("012", (hosts[0], *hosts), strict=True)
    ]
    require_success(nodes)
    for node in nodes:
        with node.stdout as lines:
            found = [line.split()[1] for line in lines if line.startswith(b"interface")]
        assert found == [b"eth4", b"eth4", b"eth6"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("NNODES", "0"), ("NNODES", "two"), ("MASTER_PORT", "x"), ("GLOO_SOCKET_IFNAME", "absent0")],
)
def test_a_variable_that_cannot_work_is_named(name, value, monkeypatch):
    for key, usual in {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "[::1]"}.items():
        monkeypatch.setenv(key, usual)
    assert nodes_from_environment() == Nodes(count=2, index=1, address="::1")
    monkeypatch.setenv(name, value)
    with pytest.raises(LmkilnError, match=f"{name} .*{value}"):
        nodes_from_environment()
