"""A folder that the table of mounts calls Google Drive, with a bin that notes what it is given."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lmkiln import drive
from lmkiln.checkpoint import folder
from lmkiln.cli.main import main
from lmkiln.files import replacing_folder
from lmkiln.storage import filesystems, mirror, runs
from lmkiln.storage.remote import Remote
from tests.helpers import Workspace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Colab's mount is Linux's")

RUN = "aaaaaaaaaaaa-bbbbbbbb"
LARGE = drive.LARGE_BYTES


@pytest.fixture
def mount(tmp_path, monkeypatch):
    (top := tmp_path.resolve() / "drive").mkdir()
    (table := tmp_path / "mounts").write_text(f"sda / ext4 rw 0 0\ndrive {top} fuse.drive rw 0 0\n")
    monkeypatch.setattr(drive, "MOUNTS", table)
    return top


@pytest.fixture
def binned(mount, monkeypatch):
    """The first byte of each large file that is deleted or replaced on the mount."""
    found, unlink, replace = [], os.unlink, os.replace

    def note(path, dir_fd=None):
        path = (Path(f"/proc/self/fd/{dir_fd}") / path if dir_fd else Path(path)).resolve()
        if path.is_relative_to(mount) and path.is_file() and path.stat().st_size >= LARGE:
            found.append(path.read_bytes()[0])

    monkeypatch.setattr(os, "unlink", lambda path, **at: note(path, **at) or unlink(path, **at))
    monkeypatch.setattr(os, "replace", lambda new, old: note(old) or replace(new, old))
    return found


@pytest.fixture
def remote(mount, tmp_path, monkeypatch):
    monkeypatch.chdir(Workspace.create(tmp_path / "w").root)
    assert main(["remote", str(mount / "storage")]) == 0
    return Remote(Path.cwd())


def write(path, byte=0):
    path.write_bytes(bytes([byte]) * LARGE)
    return path


def save(run, step):
    with folder.staging(run) as new:
        write(new / "tensors", step)
        folder.seal(new, step)


def steps(run):
    return [folder.step_of(path.name) for path in folder.checkpoints(run)]


def test_the_mirror_keeps_two_checkpoints_and_bins_only_one_at_the_end(remote, binned, tmp_path):
    uploader = mirror.Uploader(Path.cwd(), run := tmp_path / RUN, keep=1)
    for step in range(1, 5):
        save(run, step)
        assert uploader.sync()
    assert steps(remote.folder / "resume" / RUN) == [4, 3] and not binned
    mirror.remove_replaced_run(remote, RUN)
    assert binned == [3] and not remote.files("resume")


def test_a_replaced_failed_or_removed_upload_takes_no_room(remote, binned, tmp_path):
    for byte in (1, 2):
        remote.put(source := write(tmp_path / "object", byte), "files/a")
    stored = remote.folder / "files/a"
    assert stored.read_bytes()[0] == 2
    stored.chmod(0o444)
    remote.remove_file("files/a")
    with pytest.raises(ZeroDivisionError):
        filesystems.put_file(remote._fs, source, str(stored), lambda: 1 / 0)
    assert not binned and not [*stored.parent.iterdir()]


def test_a_workspace_on_drive_deletes_its_checkpoints_emptied(mount, binned):
    run = mount / RUN
    for step in range(1, 5):
        save(run, step)
        folder.prune(run, keep=1)
        with replacing_folder(mount / "model") as new:
            write(new / "weights")
    assert steps(run) == [4, 3]
    (partial := run / ".partial-killed").mkdir()
    write(partial / "tensors")
    folder.clear_partial(run)
    runs.remove_run(run)
    assert not binned and not run.exists()


def test_what_another_name_or_a_reader_holds_is_never_emptied(mount, tmp_path):
    (old := mount / "old").mkdir()
    (link := mount / "link").hardlink_to(write(old / "linked"))
    (old / "pointer").symlink_to(target := write(mount / "target"))
    (shortcut := mount / "shortcut").symlink_to(mount)
    with write(old / "open").open("rb") as file:
        late = subprocess.Popen(
            ["sh", "-c", f"read _; wc -c </proc/self/fd/{file.fileno()}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[file.fileno()],
        )
    # Unlike Python's mmap, torch's keeps no descriptor open.
    mapped = torch.from_file(str(write(old / "mapped", 1)), size=LARGE, dtype=torch.uint8)
    for path in (old, shortcut, elsewhere := write(tmp_path / "elsewhere")):
        drive.discard(path)
    assert int(late.communicate(b"\n")[0]) == mapped.sum() == LARGE
    assert {path.stat().st_size for path in (link, target, elsewhere)} == {LARGE}


def test_a_kill_while_emptying_leaves_no_empty_file_in_its_name(mount, monkeypatch):
    save(run := mount / RUN, 1)
    seen, truncate = [], os.truncate

    def look(path, length):
        truncate(path, length)
        seen.extend(run.glob("*/tensors"))
        seen.append(Path(path).suffix)

    monkeypatch.setattr(os, "truncate", look)
    drive.discard(run)
    assert seen == [".tmp"]
