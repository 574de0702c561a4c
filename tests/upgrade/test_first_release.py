"""What the released code stored, opened with today's. The release comes from git's history."""

import json
import shutil
import tempfile
from itertools import islice

import pytest

from lmkiln.data.corpus.demo import demo_documents
from lmkiln.recipe.code import code_hashes
from lmkiln.recipe.params_file import load_params
from lmkiln.recipe.recipes import recipe_texts
from tests.helpers import TINY, Workspace, live_steps, read_log, stages_run, wait_until

PRINT_RECIPES = """
import json, pathlib, sys
from lmkiln.pipeline.params_file import load_params, preset_values, set_params
from lmkiln.pipeline.recipes import recipe_texts
root, found = pathlib.Path(), {}
for preset in root.glob("presets/*.yaml"):
    set_params(root, preset_values(preset.stem, root, root))
    found[(root / "params.yaml").read_text()] = recipe_texts(load_params(root), root)
print(json.dumps(found))
"""
RESCORED = {"evaluate", "report"}  # since val_bpb and the report's commands were corrected
REDONE = RESCORED | {"export"}  # with texts of its own, which that used to name


def released(root, release):
    return Workspace(root, PYTHONPATH=str(release / "src"))


def commit(workspace):
    workspace.call("git", "add", "--all", "--", ":!texts")
    workspace.call("git", "commit", "-qm", "Record the results")


@pytest.fixture(scope="module")
def finished(release, tmp_path_factory, request):
    """A finished workspace with texts of its own, a remote, a journal and an export."""
    folder = tmp_path_factory.mktemp("finished")
    released(folder, release).lmkiln("init", "w")
    old = released(folder / "w", release)
    (old.root / "texts").mkdir()
    for number, text in enumerate(islice(demo_documents(), 20)):
        (old.root / f"texts/{number}.txt").write_text(text)
    old.lmkiln("set", *TINY, "data.source=texts")
    storage = tempfile.TemporaryDirectory()  # that release could not write an accent into a path
    request.addfinalizer(storage.cleanup)
    (folder / "storage").symlink_to(storage.name)
    old.lmkiln("remote", storage.name)
    old.lmkiln("run", "--note", "before the upgrade")
    assert json.loads((old.root / ".lmkiln-template.json").read_text())["version"] == 1
    commit(old)
    return old


def copy_of(workspace, folder):
    return Workspace(shutil.copytree(workspace.root, folder))


def clone_of(workspace, folder):
    workspace.call("git", "clone", "-q", ".", str(folder))
    return Workspace(folder)


def stale(workspace):
    """The stale stages. The plan is about the machine, and is not kept across releases."""
    lines = workspace.lmkiln("status").splitlines()
    assert any(line.startswith("train") for line in lines)
    reasons = dict(map(str.strip, line.split("stale:")) for line in lines if "stale:" in line)
    return {stage: why for stage, why in reasons.items() if stage != "tune"}


def test_every_preset_has_the_recipes_that_it_had(release, tmp_path):
    old = released(shutil.copytree(release, tmp_path / "checkout"), release)
    by_params = json.loads(old.call("python", "-c", PRINT_RECIPES))
    new = Workspace.create(tmp_path / "new").root
    for params, recipes in by_params.items():
        (new / "params.yaml").write_text(params)
        now = recipe_texts(load_params(new), new)
        changed = {stage for stage, text in recipes.items() if now[stage] != text}
        assert changed - {"launch"} == RESCORED
    assert len(by_params) == 6


def test_a_checkouts_edited_stage_keeps_its_recipe(release, tmp_path):
    old = released(root := shutil.copytree(release, tmp_path / "checkout"), release)
    with (root / "stages/train.py").open("a") as file:
        file.write("from lmkiln.data import demo\n")
    old.call("python", "-m", "stages.recipe")
    before = json.loads((root / "artifacts/recipe/train.json").read_text())["code"]
    assert code_hashes("train", root) == before


@pytest.mark.slow
def test_a_finished_workspace_stays_finished(finished, tmp_path):
    plain, workspace = (copy_of(finished, tmp_path / name) for name in ("plain", "w"))
    assert stages_run(plain.dvc("repro")) - {"tune", "summary"} == REDONE
    assert "val_bpb counted" in stale(workspace)["evaluate"]
    assert stale(workspace).keys() <= REDONE | {"summary"}
    assert stages_run(workspace.lmkiln("run")) == REDONE | {"summary"}
    assert plain.weights() == workspace.weights() == finished.weights()

    runs = json.loads(workspace.lmkiln("runs", "--json"))  # with the old scores, and the new
    (run,) = (run for run in runs if run["note"] == "before the upgrade")
    workspace.lmkiln("runs", "--get", run["name"], "--out", "back")
    assert (workspace.root / "back/model.safetensors").read_bytes() == finished.weights()


@pytest.mark.slow
def test_the_model_and_its_export_give_the_samples_that_they_gave(finished):
    sample = finished.read("samples.json")[0]
    for folder in ("model", "export/hf"):
        command = ["generate", str(finished.root / "artifacts" / folder), sample["prompt"]]
        said = Workspace(finished.root.parent).lmkiln(*command, "--max-tokens", "8")
        assert sample["text"] in said


@pytest.mark.slow
def test_a_clone_finds_its_own_results_on_the_remote(finished, tmp_path):
    (by_path,) = (finished.root.parent / "storage/sources").iterdir()
    by_path.write_text(json.dumps({"version": 1, "files": {"another project's.txt": "0" * 64}}))
    clone = clone_of(finished, tmp_path / "clone")
    redone = REDONE | {"summary"}  # at most: another test may have sent the scores
    assert stale(clone).keys() <= redone and stages_run(clone.lmkiln("run")) <= redone
    assert clone.weights() == finished.weights()


@pytest.mark.slow
def test_the_same_params_give_the_same_shards_curve_and_scores(finished, tmp_path):
    new = Workspace.create(tmp_path / "new")
    shutil.copy(finished.root / "params.yaml", new.root)
    shutil.copytree(finished.root / "texts", new.root / "texts")
    assert "train" in stages_run(new.lmkiln("run", "evaluate"))
    for name in ("shards/train/manifest.json", "shards/val/manifest.json", "workload.json"):
        assert new.read(name) == finished.read(name)
    now, then = ([row["loss"] for row in read_log(w.root)] for w in (new, finished))
    assert now == pytest.approx(then, abs=1e-3)
    scores = (workspace.read("eval/metrics.json") for workspace in (new, finished))
    assert next(scores) == pytest.approx(next(scores), abs=1e-3)


@pytest.mark.slow
def test_an_unfinished_run_goes_on_here_or_elsewhere(finished, release, tmp_path):
    old = released(shutil.copytree(finished.root, tmp_path / "old"), release)
    old.set("train.tokens=102400")
    with old.start("lmkiln", "run", "train") as process:
        wait_until(lambda: process.poll() is not None or live_steps(old.root) > 5, "steps")
        process.terminate()
        process.communicate()
    step = live_steps(old.root)
    commit(old)

    clone, here = clone_of(old, tmp_path / "clone"), Workspace(old.root)
    assert stages_run(clone.lmkiln("run", "train")) <= {"tune", "train"}
    here.dvc("remote", "default", "--unset")
    assert stages_run(here.dvc("repro", "train")) <= {"tune", "train"}
    for workspace in (clone, here):
        assert workspace.read("train/metrics.json")["resumed_from_step"] == step > 0
        assert len(read_log(workspace.root)) == 400


@pytest.mark.slow
@pytest.mark.long
def test_an_edited_stage_stays_fresh_until_its_meaning_changes(finished, release, tmp_path):
    old = released(shutil.copytree(finished.root, tmp_path / "old"), release)
    stage, helper = old.root / "stages/train.py", old.root / "helper.py"
    stage.write_text(stage.read_text().replace("def main", "import helper\n\ndef main"))
    helper.write_text("X = 1\n")
    assert "train" in stages_run(old.lmkiln("run", "train"))
    commit(old)

    clone, workspace = clone_of(old, tmp_path / "clone"), Workspace(old.root)
    (clone.root / "texts").symlink_to(old.root / "texts")
    (clone.root / "dvc.lock").unlink()
    said = clone.lmkiln("run", "train")
    assert stages_run(said) == set() and "kept no record of helper.py" in said

    assert stages_run(workspace.dvc("repro", "train")) <= {"tune"}
    stage.write_text("# a remark\n" + stage.read_text())
    assert "train" not in stale(workspace)
    helper.write_text("X = 2\n")
    assert stale(workspace)["train"] == "helper.py changed"


@pytest.mark.slow
def test_a_finished_run_extends_from_its_weights(finished, tmp_path):
    workspace = copy_of(finished, tmp_path / "w")
    workspace.dvc("remote", "default", "--unset")
    said = workspace.lmkiln("extend", "10240")
    assert "stored without its optimizer's state" in said and "from the weights alone" in said
    metrics, before = (w.read("train/metrics.json") for w in (workspace, finished))
    assert metrics["resumed_from_step"] == 20 and metrics["val_loss"] < before["val_loss"]
