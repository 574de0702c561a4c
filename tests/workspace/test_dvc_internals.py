"""Contract tests: what lmkiln assumes of DVC's internals, held to the installed version."""

import os
import shutil
import subprocess
import sys

import pytest

from lmkiln.errors import LmkilnError, StageFailed
from lmkiln.files import md5
from lmkiln.workspace import dvc, dvc_internals
from lmkiln.workspace.graph import leading_to, named_stages, read_graph
from lmkiln.workspace.lockfile import output_hashes, read_lock
from tests.helpers import Workspace

GRAPH = """
stages:
  grid:
    matrix: {size: [1, 2], kind: [a]}
    cmd: cp made/file grid-${item.size}${item.kind}
    deps: [made/file]
    outs: ["grid-${item.size}${item.kind}"]
  make:
    cmd: mkdir made && echo text > made/file && cp .dvc/tmp/rwlock held
    outs: [made, {held: {push: false}}]
  each:
    foreach: [x]
    do:
      cmd: echo ${word} > each-${item}
      params: [word]
      always_changed: true
      outs: [{"each-${item}": {cache: false}}]
"""


@pytest.fixture(scope="module")
def committed(tmp_path_factory):
    root = tmp_path_factory.mktemp("dvc") / "w"
    root.mkdir()
    workspace = Workspace(root)
    (root / "dvc.yaml").write_text(GRAPH)
    (root / "params.yaml").write_text("word: hello")
    workspace.call("git", "init")
    workspace.dvc("init")
    workspace.dvc("remote", "add", "--default", "store", "../store")
    workspace.dvc("remote", "modify", "--local", "store", "verify", "true")
    workspace.dvc("repro", "make")
    workspace.dvc("push", "make")
    workspace.call("git", "add", ".")
    workspace.call("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Make")
    return root.parent


@pytest.fixture
def root(committed, tmp_path):
    return shutil.copytree(committed, tmp_path / "copy") / "w"


def test_foreach_matrix_and_variables_are_expanded_and_ordered(root):
    graph = read_graph(root)
    assert list(graph) == ["make", "grid@1-a", "grid@2-a", "each@x"]
    assert leading_to(graph, named_stages(graph, "grid")) == list(graph)[:3]
    assert graph["grid@2-a"] == dvc_internals.Stage(
        "cp made/file grid-2a", ["made/file"], ["grid-2a"], False, [], ["grid-2a"], ["grid-2a"]
    )
    assert graph["each@x"] == dvc_internals.Stage(
        "echo hello > each-x",
        [],
        ["each-x"],
        True,
        ["params.yaml"],
        [],
        ["each-x"],
        restorable=False,
    )
    assert graph["make"].pushed == ["made"]


def test_a_graph_that_dvc_refuses_is_an_error_with_its_cause(root):
    (root / "dvc.yaml").write_text(GRAPH.replace("${word}", "${absent}"))
    with pytest.raises(LmkilnError, match=r"(?s)DVC cannot read.*absent"):
        read_graph(root)


def test_objects_are_where_dvc_put_them_in_the_cache_and_the_remote(root):
    name, _, remote, verifies = dvc_internals.default_remote(root)
    assert (name, remote, verifies) == ("store", str(root.parent / "store"), True)
    listing, file = output_hashes(read_lock(root))["made"], md5(root / "made/file")
    assert listing.endswith(dvc_internals.LISTING)
    for folder in (dvc_internals.cache_folder(root), root.parent / "store"):
        stored = (folder / dvc_internals.object_path(listing)).read_bytes()
        assert dvc_internals.listed_objects(stored) == {"file": file}
        assert (folder / dvc_internals.object_path(file)).read_text() == "text\n"


def test_an_upload_reports_progress(root):
    _, filesystem, remote, _ = dvc_internals.default_remote(root)
    calls = []
    callback = dvc_internals.progress_callback(lambda: calls.append(1))
    filesystem.put_file(str(root / "dvc.yaml"), f"{remote}/sent", callback=callback)
    callback.relative_update(1)
    assert calls and (root.parent / "store/sent").read_text() == GRAPH


def test_the_cache_is_refilled_from_the_workspace_unless_that_was_edited(root):
    cache = dvc_internals.cache_folder(root)
    shutil.rmtree(cache)
    (root / "held").write_text("edited")
    dvc_internals.refill_cache(root, "make")
    assert (cache / dvc_internals.object_path(md5(root / "made/file"))).exists()
    assert not (cache / dvc_internals.object_path(md5(root / "held"))).exists()


def test_a_copy_elsewhere_shares_the_cache_and_the_remote(root, tmp_path):
    (tmp_path / "far/away/.dvc").mkdir(parents=True)
    copy = tmp_path / "far/away"
    dvc_internals.share_config(root, copy)
    assert dvc_internals.cache_folder(copy) == dvc_internals.cache_folder(root)
    assert dvc_internals.default_remote(copy)[2:] == dvc_internals.default_remote(root)[2:]


def test_repro_shows_stages_and_errors_and_no_advice(root, capfd):
    (session := dvc.Session(root)).repro("--single-item", "grid@1-a")
    assert capfd.readouterr().out.strip().splitlines() == [
        "Running stage 'grid@1-a':",
        "> cp made/file grid-1a",
    ]
    with pytest.raises(StageFailed):
        session.repro("absent")
    assert "absent" in capfd.readouterr().err


def test_the_lock_names_the_process_that_runs_a_stage(root):
    (root / "dvc.yaml").write_text(GRAPH.replace("echo text", "echo other"))
    with subprocess.Popen([sys.executable, "-m", "dvc", "repro", "make"], cwd=root) as child:
        assert child.wait() == 0
    assert dvc_internals.lock_holders(root) == []
    shutil.copy(root / "held", root / dvc_internals.RUN_LOCK)
    assert set(dvc_internals.lock_holders(root)) == {child.pid}


def test_a_stop_while_dvc_writes_its_lock_loses_nothing(tmp_path):
    workspace, lock = Workspace.create(tmp_path / "w"), tmp_path / "w/dvc.lock"
    lock.touch()  # as plain DVC leaves it
    assert "dvc.lock" in workspace.lmkiln("run", "recipe")
    before = lock.read_bytes()
    stopped = (
        "import os, sys; from dvc.utils.serialize import _yaml\n"
        "_yaml._dump = lambda *_: os._exit(9)\n"
        "from lmkiln.workspace import dvc_internals\n"
        "from dvc.cli import main\n"
        "dvc_internals._write_lock_atomically(); main(['repro', '-s', 'tasks'])"
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", stopped], cwd=workspace.root, env=os.environ | dvc.environment()
        ).returncode
        == 9
    )
    assert lock.read_bytes() == before
