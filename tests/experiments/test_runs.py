"""Each run's record: its name, rank and model, on the remote, and what `clean --keep` frees."""

import json
import shutil
from dataclasses import replace

import pytest

from lmkiln.experiments import records
from lmkiln.files import md5
from lmkiln.storage.objects import Store
from lmkiln.workspace.dvc_internals import object_path
from tests.helpers import Workspace, conversations, stages_run, write_lines

WEIGHTS = "model.safetensors"


def listed(workspace):
    with workspace.start("lmkiln", "runs", "--json", stderr=None) as process:
        return json.loads(process.communicate()[0])


def got(workspace, name):
    workspace.lmkiln("runs", "--get", name)
    return md5(workspace.root / "models" / name / WEIGHTS)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A chat run whose tuning fails, a sound one, and that again with other samples.

    The remote is set after the first, and nothing is ever committed.
    """
    folder = tmp_path_factory.mktemp("runs")
    workspace = Workspace.create(folder / "w", "model.context=96", "train.batch_tokens=384")
    write_lines(folder / "w/talk.jsonl", ({"messages": turns} for turns in conversations(120)))
    workspace.set("chat.source=talk.jsonl", "chat.lr=1e-12", "train.tokens=19200")
    workspace.lmkiln("run", "chat", "--note", "too slow")
    weights = [md5(folder / "w/artifacts/chat/model" / WEIGHTS)]
    workspace.dvc("remote", "add", "--default", "storage", "../storage")
    (folder / "storage").mkdir()
    workspace.set("chat.lr=auto")
    workspace.lmkiln("run", "chat", "--note", "sound")
    partial = listed(workspace)[-1]["name"]
    workspace.lmkiln("run")
    weights.append(md5(folder / "w/artifacts/chat/model" / WEIGHTS))
    workspace.lmkiln("sweep", "sample.seed=5", "--note", "other samples")
    return folder, partial, weights


@pytest.fixture
def workspace(made, tmp_path):
    return Workspace(shutil.copytree(made[0], tmp_path / "copy", symlinks=True) / "w")


def teammate(workspace):
    other = Workspace.create(workspace.root.with_name("other"))
    other.lmkiln("remote", str(workspace.root.with_name("storage")))
    return other


@pytest.mark.slow
def test_a_teammate_with_only_the_remote_lists_compares_and_gets_every_run(made, workspace):
    _, partial, weights = made
    failed, sound, resampled = runs = listed(workspace)
    assert [run["note"] for run in runs] == ["too slow", "sound", "other samples"]
    assert sound["outputs"]["artifacts/chat"] == resampled["outputs"]["artifacts/chat"]
    assert failed["metrics"]["verdict"] == failed["verdicts"]["chat"]
    assert failed["metrics"]["chat_loss"] > sound["metrics"]["chat_loss"]
    shown = workspace.dvc("exp", "show", "-A", "--csv")
    assert all(run["name"] in shown for run in runs)

    other = teammate(workspace)
    shutil.rmtree(workspace.root)
    assert listed(other) == runs
    assert [got(other, name) for name in (failed["name"], partial)] == weights
    said = other.lmkiln("compare")
    assert f": {sound['name']}, {resampled['name']}." in said  # they tie
    assert (other.root / "compare.html").read_text().count("Loss on held-out replies") == 1
    assert "params.yaml" in other.lmkiln("compare", "--out", "params.yaml", code=2)


@pytest.mark.slow
def test_runs_outlast_git_and_dvcs_garbage_collection(made, workspace):
    runs = listed(workspace)
    workspace.dvc("gc", "--workspace", "--force")
    shutil.rmtree(workspace.root / ".git")
    assert listed(workspace) == runs and got(workspace, runs[0]["name"]) == made[2][0]


@pytest.mark.slow
def test_any_run_is_extended_by_the_command_that_its_verdict_gives(workspace):
    run, params = listed(workspace)[0], (workspace.root / "params.yaml").read_bytes()
    command = run["verdicts"]["train"].split("`")[1].split()
    assert command[3:] == ["--from", run["name"]]
    assert "train" in stages_run(workspace.lmkiln(*command[1:]))
    longer = listed(workspace)[-1]
    assert longer["params"]["chat.lr"] == 1e-12 and longer["metrics"]["resumed_from_step"] == 50
    assert longer["metrics"]["tokens"] == 38400
    assert (workspace.root / "params.yaml").read_bytes() == params


@pytest.mark.slow
def test_clean_frees_the_lesser_runs_and_nothing_that_another_needs(made, workspace):
    failed, sound, resampled = runs = listed(workspace)
    here, there = workspace.root / ".dvc/cache", workspace.root.with_name("storage")
    lesser, better = map(object_path, made[2])
    said = workspace.lmkiln("clean", "--keep", "1", "--shared", "--dry-run")
    assert [x.split()[0] for x in said.splitlines() if " goes " in x] == [failed["name"]]
    assert (here / lesser).exists() and (there / lesser).exists()

    other = teammate(workspace)  # another project, which has made the very same run
    other.lmkiln("clean", "--keep", "0", "--shared")
    (same,) = (x for x in records.read_runs(other.root) if x.name == failed["name"])
    records.save(Store(other.root), replace(same, project="theirs"))
    claim = shutil.copytree(other.root / ".lmkiln/records/theirs", there / "records/theirs")
    workspace.lmkiln("clean", "--keep", "1", "--shared")
    assert (there / lesser).exists()

    for folder in (claim, workspace.root / ".lmkiln/records/theirs"):
        shutil.rmtree(folder)
    workspace.lmkiln("clean", "--keep", "1")
    assert not (here / lesser).exists() and (there / lesser).exists()
    workspace.lmkiln("clean", "--keep", "1", "--shared")
    assert not (there / lesser).exists() and (here / better).exists()
    assert listed(workspace) == runs
    assert failed["name"] in workspace.lmkiln("runs", "--get", failed["name"], code=2)
    assert got(other, resampled["name"]) == got(other, sound["name"]) == made[2][1]
    assert stages_run(workspace.lmkiln("run")) == set()
