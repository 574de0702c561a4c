"""Nodes that wait for each other, over real sockets on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from lmkiln.distributed import rendezvous
from lmkiln.distributed.nodes import Nodes
from lmkiln.errors import LmkilnError
from tests.helpers import free_port, wait_until


@pytest.fixture
def arrive(monkeypatch):
    """Starts a node's wait in a thread. Whoever still waits when the test ends gives up."""
    monkeypatch.setattr(rendezvous, "POLL_SECONDS", 0.01)
    port, over = free_port(), Event()
    with ThreadPoolExecutor(8) as threads:

        def start(index, count=3, attempt=0, give_up=over.is_set):
            nodes = Nodes(count=count, index=index, address="127.0.0.1", port=port)
            return threads.submit(rendezvous.meet, nodes, attempt, give_up)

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
    assert not any(node.done() for node in early)
    assert [node.result(60) for node in (arrive(2, attempt=1), *early)] == [2, 2, 2]


def test_a_node_that_has_left_is_waited_for_again(arrive):
    host, polls = arrive(0), iter(range(50))
    assert arrive(1, give_up=lambda: next(polls, None) is None).result(60) is None
    last = arrive(2)
    with pytest.raises(TimeoutError):
        host.result(0.3)
    assert [node.result(60) for node in (arrive(1), last, host)] == [0, 0, 0]


def test_a_port_in_use_is_refused(arrive):
    with socket.create_server(("127.0.0.1", arrive.port)), pytest.raises(LmkilnError, match="PORT"):
        arrive(0).result(60)


def test_nodes_that_disagree_are_refused(arrive):
    arrive(1, count=2)
    with pytest.raises(LmkilnError, match="differ in NNODES"):
        arrive(0).result(60)
