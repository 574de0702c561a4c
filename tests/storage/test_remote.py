"""The remote itself: unmounted disks, missing buckets, dropped connections, and addresses."""

import errno
import os
import shutil

import pytest

from lmkiln.cli.main import main
from lmkiln.errors import LmkilnError
from lmkiln.experiments import records
from lmkiln.storage import filesystems
from lmkiln.storage.remote import MARKER, Remote, Unreachable, mark, open_remote, set_remote
from tests.helpers import Workspace


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(Workspace.create(tmp_path / "w").root)
    return tmp_path / "w"


@pytest.fixture
def note(tmp_path):
    (tmp_path / "note").write_text("four")
    return tmp_path / "note"


def configure(root, url, **options):
    """Write what `dvc remote add` would, without the seconds that it takes."""
    lines = "".join(f"{key} = {value}\n" for key, value in {"url": url, **options}.items())
    (root / ".dvc/config").write_text(f"[core]\nremote = near\n['remote \"near\"']\n{lines}")


def assert_unreachable(remote, note, match=None):
    for call in (
        lambda: remote.files("results"),
        lambda: remote.sizes(["results/a"]),
        lambda: remote.get("results/a", note.with_name("copy")),
        lambda: remote.put(note, "results/a"),
        lambda: remote.remove("results"),
    ):
        with pytest.raises(Unreachable, match=match):
            call()


@pytest.mark.parametrize("storage", ["folder"], indirect=True)
def test_an_unmounted_disk_is_an_outage(root, storage, note, capsys, monkeypatch):
    assert main(["remote", *storage.arguments]) == 0
    assert MARKER in capsys.readouterr().out
    remote = open_remote(root)
    remote.put(note, "results/a")
    with storage.outage():
        for each in (remote, open_remote(root)):
            assert_unreachable(each, note, r"Is its disk mounted\?.*`lmkiln remote ")
        (storage.path / "files").mkdir()  # as by a `dvc push` that was under way
        assert_unreachable(remote, note, "mounted")
        (storage.path / "files").rmdir()
    assert remote.sizes(["results/a", "results/b"]) == [4, None]

    monkeypatch.setattr(filesystems, "file_size", lambda *_: shutil.rmtree(storage.path))
    with pytest.raises(Unreachable, match="mounted"):  # it goes in the middle of a call
        remote.sizes(["results/a"])


def test_records_are_exchanged_and_one_file_is_removed(root, storage, note):
    assert main(["remote", *storage.arguments]) == 0
    remote = open_remote(root)
    assert records.fetch(root, remote, "mine") == set()
    for name in ("mine/a.1.json", "mine/b.1.json", "theirs/a.1.json"):
        remote.put(note, f"records/{name}")
    for _ in range(2):
        remote.remove_file("records/mine/b.1.json")
    assert records.fetch(root, remote, "mine") == {"mine/a.1.json"}
    assert records.fetch(root, remote) == {"mine/a.1.json", "theirs/a.1.json"}
    assert (root / ".lmkiln/records/theirs/a.1.json").read_bytes() == note.read_bytes()


def test_a_new_folder_is_announced_once_and_a_bad_one_refused(root, tmp_path, note, capsys):
    mark(tmp_path / "new/storage")
    assert MARKER in capsys.readouterr().out
    mark(tmp_path / "new/storage")
    assert capsys.readouterr().out == ""
    assert main(["remote", str(note / "storage")]) == 2
    assert "note/storage" in capsys.readouterr().err


def test_a_folder_from_before_markers_works_unchanged(root, tmp_path, note):
    (tmp_path / "old/runs").mkdir(parents=True)
    configure(root, tmp_path / "old", verify="true")
    open_remote(root).put(note, "results/a")
    assert {path.name for path in (tmp_path / "old").iterdir()} == {"runs", "results"}


def test_a_plain_dvc_remote_is_marked_on_first_contact_only(root, tmp_path, note, capsys):
    (disk := tmp_path / "disk").mkdir()
    configure(root, disk)
    assert open_remote(root).files("results") == []
    assert MARKER in capsys.readouterr().out and Remote(root).verifies
    (disk / MARKER).unlink()
    assert_unreachable(open_remote(root), note, "mounted")


def test_a_failing_disk_is_not_an_empty_or_a_cleared_folder(root, tmp_path, note, monkeypatch):
    mark(tmp_path / "disk")
    configure(root, tmp_path / "disk", verify="true")
    remote = Remote(root)
    remote.put(note, "results/a")

    def stale(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    with monkeypatch.context() as patch, pytest.raises(Unreachable, match="Stale"):
        patch.setattr(os, "scandir", stale)
        remote.files("results")
    with monkeypatch.context() as patch, pytest.raises(Unreachable, match="still there"):
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        remote.remove("results")


@pytest.mark.slow
@pytest.mark.parametrize(
    "storage", ["s3", pytest.param("azure", marks=pytest.mark.long)], indirect=True
)
def test_a_missing_bucket_is_not_an_absent_file(root, storage, note):
    url = storage.arguments[0]
    options = {"endpointurl": storage.endpoint} if url.startswith("s3") else {}
    configure(root, url, **options)
    remote = Remote(root)
    note.write_bytes(content := os.urandom(2 * filesystems.CHUNK_BYTES + 1))  # sent in parts
    assert remote.files("files") == []
    Remote(root).put(note, "files/7")
    assert remote.sizes([f"files/{n}" for n in range(6, 9)]) == [None, len(content), None]
    remote.get("files/7", note.with_name("copy"))
    assert note.with_name("copy").read_bytes() == content

    configure(root, url.replace("runs", "misspelt"), **options)
    for call in (Remote(root).files, lambda path: Remote(root).sizes([path])):
        with pytest.raises(Unreachable, match="bucket"):
            call("files/7")


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["ssh"], indirect=True)
def test_ssh_reconnects_after_a_drop_a_silence_and_an_outage(root, storage, note, monkeypatch):
    configure(root, storage.arguments[0])
    remote = Remote(root)
    remote.put(note, "results/a")
    monkeypatch.setattr(filesystems, "KEEPALIVE_SECONDS", 0.5)
    for fault in (storage.drop, storage.go_silent):
        fault()
        assert remote.sizes(["results/a", "results/b"]) == [4, None]
    storage.drop()
    assert [str(path) for path in remote.files("results")] == ["a"]
    with storage.outage():
        assert_unreachable(remote, note)
    remote.remove("results")
    assert not (storage.path / "lmkiln/results").exists()


@pytest.mark.parametrize("user", ["ec2-user", "first.last", "first.last@example.com"])
def test_any_user_name_is_accepted(user, tmp_path):
    url, workspace = f"ssh://{user}@127.0.0.1:2222/x", Workspace.create(tmp_path)
    assert (
        set_remote(tmp_path, url, None)
        == url
        == workspace.dvc("config", "remote.storage.url").strip()
    )


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("azure://runs@account/x", "account_name"),  # DVC would drop the container
        ("ssh://ec2-user:two words@127.0.0.1/x", "holds credentials"),
    ],
)
def test_an_address_that_would_go_wrong_is_refused(url, words, tmp_path):
    with pytest.raises(LmkilnError, match=words):
        set_remote(tmp_path, url, None)
