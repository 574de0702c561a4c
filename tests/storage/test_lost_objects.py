"""Shared storage that lacks the files behind a result: after a failed upload, or `dvc gc -c`."""

import shutil

import pytest

from lmkiln.files import md5
from lmkiln.runner.executor import Executor
from lmkiln.storage import objects
from lmkiln.storage.remote import Remote, Unreachable
from lmkiln.workspace import dvc, dvc_internals, lockfile
from tests.helpers import Workspace, stages_run

pytestmark = pytest.mark.slow


@pytest.fixture
def machine(tmp_path):
    def make(name):
        workspace = Workspace.create(tmp_path / name)
        workspace.lmkiln("remote", str(tmp_path / "storage"))
        return workspace

    return make


def stored(workspace, name):
    return workspace.root.parent / "storage" / dvc_internals.object_path(md5(workspace.root / name))


@pytest.mark.long
def test_lost_files_are_restored_by_who_has_them_and_remade_by_who_has_not(machine):
    first = machine("first")
    first.lmkiln("run", "train")
    weights = stored(first, "artifacts/model/model.safetensors")
    weights.unlink()  # the folder's listing stays, which DVC takes for proof
    shutil.rmtree(first.root / ".dvc/cache")
    said = first.lmkiln("run", "train")
    assert stages_run(said) == set()
    assert weights.read_bytes() == first.weights()

    weights.unlink()
    said = machine("second").lmkiln("run", "train")
    assert stages_run(said) == {"tune", "train"}
    third = machine("third")
    assert stages_run(third.lmkiln("run", "train")) == set()
    assert third.weights() == first.weights()


def test_no_record_arrives_before_its_files(machine, tmp_path, monkeypatch, capsys):
    workspace, ask, put = machine("first"), dvc.ask, Remote.put

    def all_but_objects(self, source, path):
        if path.startswith("files/"):
            raise Unreachable("the disk is full")
        put(self, source, path)

    with monkeypatch.context() as patch:  # a push that reports success, having sent nothing
        patch.setattr(dvc, "ask", lambda root, *words: "" if "push" in words else ask(root, *words))
        patch.setattr(Remote, "put", all_but_objects)
        executor = Executor(workspace.root)
        executor.advance("download", wanted=True)
        executor.finish()
    assert "warning:" in capsys.readouterr().out
    assert not (tmp_path / "storage/results/download").exists()

    assert stages_run(workspace.lmkiln("run", "download")) == set()
    assert list((tmp_path / "storage/results/download").glob("*/*.json"))
    entry, cache = lockfile.read_lock(workspace.root)["download"], workspace.root / ".dvc/cache"
    assert (
        objects.missing(Remote(workspace.root), cache, objects.named(entry, ["artifacts/text"]))
        == []
    )
