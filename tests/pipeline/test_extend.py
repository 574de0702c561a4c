"""`lmkiln extend`, through DVC, torchrun and a remote."""

import shutil

import pytest

from lmkiln.recipe.params_file import load_params
from tests.helpers import Workspace, read_log, stages_run


def losses(workspace):
    return [row["loss"] for row in read_log(workspace.root)]


@pytest.mark.slow
def test_a_run_goes_on_with_new_data_and_another_machine_reproduces_it(tmp_path):
    workspace = Workspace.create(tmp_path / "w", "data.tokens=5121")
    assert "lmkiln run" in workspace.lmkiln("extend", "10240", code=2)
    workspace.lmkiln("run", "train")
    first, tokenizer = read_log(workspace.root), workspace.read("tokenizer/tokenizer_info.json")

    workspace.lmkiln("extend", "10240")
    metrics = workspace.read("train/metrics.json")
    assert (metrics["resumed_from_step"], metrics["tokens"], metrics["epochs"]) == (20, 10240, 1)
    assert read_log(workspace.root)[:20] == first and metrics["val_loss"] < first[-1]["val_loss"]
    assert workspace.read("tokenizer/tokenizer_info.json") == tokenizer
    assert metrics["verdict"][:15] in (workspace.root / "artifacts/report.html").read_text()

    assert len(load_params(workspace.root).train.lineage) == 1

    other = Workspace.create(tmp_path / "other")
    shutil.copy(workspace.root / "params.yaml", other.root)
    other.lmkiln("run", "train")
    assert other.read("train/metrics.json")["resumed_from_step"] == 0
    assert other.weights() == workspace.weights()


@pytest.mark.slow
@pytest.mark.long
def test_another_machine_extends_from_shared_storage_twice(tmp_path):
    workspace, other = (Workspace.create(tmp_path / name, "train.epochs=0.1") for name in "ab")
    for each in (workspace, other):
        each.lmkiln("remote", str(tmp_path / "storage"))
    workspace.lmkiln("run", "train")
    assert "5,888" in workspace.lmkiln("extend", "5K", code=2)
    assert "download" not in stages_run(other.lmkiln("extend", "10240"))
    assert not stages_run(other.lmkiln("extend", "10240"))
    assert other.read("train/metrics.json")["resumed_from_step"] == 23

    shutil.copy(other.root / "params.yaml", workspace.root)
    lineage = [x.model_dump() for x in load_params(other.root).train.lineage]
    workspace.set(
        "train.tokens=20480",
        f"train.lineage={[*lineage, {'tokens': 10240}]}".replace("None", "null"),
    )
    workspace.dvc("repro", "train")
    assert workspace.read("train/metrics.json")["resumed_from_step"] == 40
    assert losses(workspace)[:40] == losses(other)
