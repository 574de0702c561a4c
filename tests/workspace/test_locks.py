"""What a run is told of the one that holds its lock."""

import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

import pytest

from lmkiln.errors import LmkilnError
from lmkiln.files import hold_lock
from lmkiln.workspace import locks, paths
from tests.helpers import wait_until

HOLDING = """
import pathlib, sys
from lmkiln.workspace import holders, locks
holders.own_name.set(sys.argv[1])
with locks.exclusive(pathlib.Path()):
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def holder(root, name):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDING, name], cwd=root, **pipes) as process:
        process.stdout.readline()
        yield process


def refusal(root):
    with pytest.raises(LmkilnError) as raised, locks.exclusive(root):
        pass
    return str(raised.value)


def test_a_refusal_names_a_live_holder_and_never_a_dead_one(tmp_path):
    with holder(tmp_path, "nightly\x1b") as process:
        assert rf": nightly\x1b (process {process.pid} in {tmp_path}). Wait" in refusal(tmp_path)
        process.kill()
    with hold_lock(tmp_path / paths.STATE / "workspace.lock"):
        assert refusal(tmp_path) == "lmkiln is already running in this workspace. Wait, or stop it."


def test_a_holder_that_has_let_go_is_not_named(tmp_path):
    with locks.exclusive(tmp_path):
        assert "(process " in refusal(tmp_path)
    with hold_lock(tmp_path / paths.STATE / "workspace.lock"):
        assert "(process " not in refusal(tmp_path)


def test_a_waiting_run_says_only_what_is_new(tmp_path, monkeypatch):
    said, looks, describe = [], [], locks.describe
    monkeypatch.setattr(locks, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(locks, "LEAST_SECONDS", 0)
    monkeypatch.setattr(locks, "say", said.append)
    monkeypatch.setattr(locks, "describe", lambda x: looks.append(x) or describe(x))
    with ExitStack() as held:
        waiter = threading.Thread(
            target=held.enter_context, args=[locks.exclusive(tmp_path, wait=True)]
        )
        with holder(tmp_path, "nightly") as process:
            waiter.start()
            wait_until(lambda: len(looks) > 3, "several looks")
            so_far = list(said)
        waiter.join()
    assert so_far == [
        f"Waiting for another run in this workspace: nightly (process {process.pid} in {tmp_path})."
    ]
