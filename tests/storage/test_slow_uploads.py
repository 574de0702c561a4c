"""Uploads that take longer than the time between saves, and the last upload of a stopped run."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from lmkiln.checkpoint import folder
from lmkiln.storage import mirror
from lmkiln.storage.remote import MARKER, Remote, Unreachable, mark
from tests.helpers import Workspace
from tests.storage.test_mirror import RUN, save, steps
from tests.storage.test_remote import configure

# The uploader, on a link that takes almost FLUSH_SECONDS for each byte, by a clock of its own.
SLOW_UPLOADER = """
import sys, time, types
from pathlib import Path
from lmkiln.storage import filesystems
from lmkiln.storage import mirror
from lmkiln.storage import remote

now, copy = 0, filesystems._copy
mirror.time = remote.time = types.SimpleNamespace(monotonic=lambda: now)

def slow_copy(source, partial, target, on_progress):
    def wait():
        global now
        now += mirror.FLUSH_SECONDS - 1
        on_progress()
        time.sleep(0.15)  # for the supervisor to look
    filesystems.CHUNK_BYTES = 1 if source.name == "tensors" else 2**20
    copy(source, partial, target, wait)

filesystems._copy = slow_copy
mirror.main("upload", Path(sys.argv[1]), Path(sys.argv[2]), 2)
"""
STALLED_UPLOADER = """
import sys, threading
from pathlib import Path
from lmkiln.storage import mirror

mirror.FLUSH_SECONDS, mirror.upload = 0.2, lambda *_: threading.Event().wait()
mirror.main("upload", Path(sys.argv[1]), Path(sys.argv[2]), 2)
"""


@pytest.fixture
def root(tmp_path):
    root = Workspace.create(tmp_path / "w").root
    mark(tmp_path / "disk")
    configure(root, tmp_path / "disk", verify="true")
    return root


@pytest.fixture
def run(tmp_path):
    return tmp_path / RUN


def local_steps(run):
    return [folder.step_of(path.name) for path in folder.checkpoints(run)]


def test_the_upload_in_flight_finishes_and_then_the_newest_goes(root, run, monkeypatch):
    uploader, put = mirror.Uploader(root, run, keep=2), Remote.put
    save(run, 10)
    assert uploader.sync()

    def overtaken(self, source, path):
        monkeypatch.setattr(Remote, "put", put)
        for step in (30, 40):
            save(run, step)
            folder.prune(run, keep=2)
        put(self, source, path)

    save(run, 20)
    monkeypatch.setattr(Remote, "put", overtaken)
    assert not uploader.sync()
    assert steps(Remote(root)) == [20, 10]
    assert uploader.sync()
    assert steps(Remote(root)) == [40, 20]
    folder.prune(run, keep=2)
    assert local_steps(run) == [40, 30] and not list(run.glob(".*"))


def test_a_lag_is_warned_of_from_three_saves_and_when_it_doubles(root, run, capsys):
    uploader, warned = mirror.Uploader(root, run, keep=1), []
    for step in range(1, 9):
        save(run, step)
        folder.prune(run, keep=1)
        uploader.report_lag()
        warned += [step] * ("warning" in capsys.readouterr().out)
        assert step > 1 or uploader.sync()
    assert warned == [4, 7]


def test_only_a_live_upload_is_spared_and_none_by_keep_0(run):
    first, second, _ = (save(run, step) for step in (1, 2, 3))
    (run / f"{folder.UPLOADING}.{second.name}.killed").touch()
    with folder.uploading(first):
        with folder.uploading(first):  # the next run's uploader
            pass
        folder.prune(run, keep=1)
        assert local_steps(run) == [3, 1]
        folder.prune(run, keep=0)
    assert list(run.iterdir()) == []


def test_a_retry_sends_only_what_is_missing(root, run, monkeypatch):
    uploader, put, tried = mirror.Uploader(root, run, keep=2), Remote.put, []

    def flaky(self, source, path):
        tried.append(source.name)
        if len(tried) == 2:
            raise Unreachable("down")
        put(self, source, path)

    monkeypatch.setattr(Remote, "put", flaky)
    save(run, 1)
    assert not uploader.sync() and uploader.sync()
    assert tried == ["tensors", folder.MANIFEST, folder.MANIFEST]


def test_a_refused_removal_is_told_once_and_made_up_for(root, run, monkeypatch, capsys):
    def refuse(self, path):
        raise Unreachable("denied")

    uploader = mirror.Uploader(root, run, keep=1)
    with monkeypatch.context() as patch:
        patch.setattr(Remote, "remove", refuse)
        for step in (1, 2, 3):
            save(run, step)
            assert uploader.sync()
    assert capsys.readouterr().out.count("denied") == 1
    save(run, 4)
    assert uploader.sync() and steps(Remote(root)) == [4]


def flush(script, root, run):
    """Run an uploader whose training has already stopped."""
    command = [sys.executable, "-c", script, root, run]
    return subprocess.run(command, input="", capture_output=True, text=True)


def test_the_last_upload_may_take_long_while_it_advances(root, run):
    save(run, 1)
    done = flush(SLOW_UPLOADER, root, run)
    assert done.returncode == 0 and steps(Remote(root)) == [1]
    assert "Waiting for the last checkpoint" in done.stdout


def test_a_stalled_last_upload_is_given_up(root, run):
    save(run, 1)
    done = flush(STALLED_UPLOADER, root, run)
    assert done.returncode == 1 and "on this machine only" in done.stdout


def test_the_uploader_outlives_its_terminal(root, run, tmp_path):
    (tmp_path / "disk" / MARKER).unlink()  # an outage, so that it has lines to print
    save(run, 1)
    terminal, screen = pty.openpty()
    command = [sys.executable, "-m", mirror.__name__, "upload", root, run, "2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=screen, stderr=screen) as uploader:
        os.close(screen)
        assert b"warning" in os.read(terminal, 1000)
        os.close(terminal)
        uploader.send_signal(signal.SIGHUP)
        save(run, 2)
        mark(tmp_path / "disk")
    assert uploader.returncode == 0 and steps(Remote(root))[0] == 2
