"""What each release stored, opened with today's code. make_fixtures.py says how it was made."""

import json
import re
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import lmkiln
from lmkiln import files
from lmkiln.cli.main import main
from lmkiln.experiments.journal import list_runs
from lmkiln.migrations.recipes import released_recipes
from lmkiln.migrations.workspace import rekey_lock, upgrade_files, with_old_defaults
from lmkiln.model.cache import decoded_logits
from lmkiln.pipeline.recipes import recipe_texts
from lmkiln.recipe.params_file import load_params, preset_values
from lmkiln.runner import status
from lmkiln.storage import mirror
from lmkiln.storage.remote import Remote
from lmkiln.workspace.template import template_folder
from tests.helpers import Workspace, live_steps, read_log, stages_run

FIXTURES = Path(__file__).with_name("fixtures")
FIRST, SECOND = "308cee8", "f1ca3a4"
# The stages whose results a corrected fault may have spoilt, in each fixture.
CORRECTED = {FIRST: {"evaluate", "sample"}, SECOND: {"tokenize", "conversations", "sample"}}
# Exports and reports named the user's files. The other two are never shared.
CHEAP = {"export", "report", "summary", "tune"}
# The second fixture's conversations are split otherwise now, so its chat is another.
REDONE = {
    FIRST: {"evaluate", "sample"},
    SECOND: {"tokenize", "conversations", "chat", "evaluate", "sample"},
}


@pytest.fixture(params=[FIRST, SECOND])
def release(request):
    return request.param


@pytest.fixture
def old(release, tmp_path):
    with tarfile.open(FIXTURES / f"{release}.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    return tmp_path


def clone_of(root):
    Workspace(root).call("git", "clone", "-q", ".", "../clone")
    return Workspace(root.parent / "clone")


def upgrade(root):
    upgrade_files(root)
    rekey_lock(root, recipe_texts(load_params(root), root))


def contents(root):
    found = (x for x in root.rglob("*") if x.is_file() and not {"sources", "tmp"} & {*x.parts[-2:]})
    return {x.relative_to(root): x.read_bytes() for x in found}


def test_every_recipe_is_recognised_as_the_release_wrote_it(release, tmp_path):
    root = Workspace.create(tmp_path).root
    for params, hashes in json.loads((FIXTURES / f"{release}.json").read_text()).items():
        (root / "params.yaml").write_bytes(with_old_defaults(params.encode(), "params.yaml"))
        texts = recipe_texts(load_params(root), root)
        for stage in hashes.keys() - {"recipe", "probe", "tune", "launch", "summary"}:
            known = [files.text_md5(x.text) for x in released_recipes(stage, texts)]
            assert hashes[stage] in known, (stage, params)


def test_todays_defaults_never_find_the_results_of_the_old_ones(release, tmp_path):
    root = Workspace.create(tmp_path).root
    (root / "params.yaml").write_text("{}")
    texts = recipe_texts(load_params(root), root)
    hashes = json.loads((FIXTURES / f"{release}.json").read_text())["{}"]
    for stage in ("download", "tokenizer", "train", "sample"):
        assert hashes[stage] not in [files.text_md5(x.text) for x in released_recipes(stage, texts)]


def test_the_files_keep_their_meaning_their_comments_and_a_copy(release, old):
    root = old / "finished"
    before = (root / "params.yaml").read_text()
    upgrade(root)
    after, params = (root / "params.yaml").read_text(), load_params(root)
    assert (params.model.arch, params.train.keep, params.data.sampling) == (
        "modern",
        "last",
        "head",
    )
    assert re.findall("#.*", after) == re.findall("#.*", before)
    assert (root / ".lmkiln/before-upgrade/params.yaml").read_text() == before
    mine, shipped = (preset_values(x, root, template_folder()) for x in ("mine", "demo"))
    assert (mine["train.seed"], mine["model.layers"], shipped["model.layers"]) == (7, 4, 2)
    assert (params.model.rotary_base, params.train.sampled_softmax) == (
        params.model.context,
        "none",
    )
    assert not (root / "presets/lfm2-124m.yaml").exists()

    reasons = status.stale_reasons(params, root, "")
    own = {x for x in reasons if any(not why.startswith("follows") for why in reasons[x])}
    assert own - CHEAP == CORRECTED[release], reasons
    assert all(reasons[stage][0].startswith(status.CORRECTED) for stage in CORRECTED[release])


@pytest.mark.slow
@pytest.mark.parametrize("release", [FIRST])  # which has every step
def test_an_upgrade_that_is_interrupted_at_any_step_ends_the_same(old, monkeypatch):
    replace, written = Path.replace, []

    def interrupted(name, stop=None):
        def write(source, target):
            if target.is_relative_to(root):
                written.append(target.relative_to(root))
            if written[-1:] == [stop]:
                raise KeyboardInterrupt
            return replace(source, target)

        root = shutil.copytree(old / "finished", old / name)
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Path, "replace", write)
            upgrade(root)
        return root

    wanted = contents(interrupted("whole"))
    # Before each of the workspace's own files, and before the last file of each folder.
    stops = {x.parts[0] if x.parts[0] != ".lmkiln" else x.parent: x for x in written}.values()
    for number, stop in enumerate(stops):
        root = interrupted(str(number), stop)
        assert written[-1] == stop
        upgrade(root)
        assert contents(root) == wanted, stop
    assert len(stops) > 8


def test_the_journal_keeps_the_run_its_recipe_and_its_model(release, old, monkeypatch, capsys):
    monkeypatch.chdir(root := old / "finished")
    assert main(["runs", "--json"]) == 0
    (run,) = json.loads(capsys.readouterr().out)
    assert (run["note"], run["params"]["model.arch"]) == ("before the upgrade", "modern")
    assert main(["runs", "--get", run["name"], "--out", "back"]) == 0
    model = root / "artifacts" / ("model" if release == FIRST else "chat/model")
    assert files.md5(root / "back/model.safetensors") == files.md5(model / "model.safetensors")

    sample = json.loads((root / "artifacts/samples.json").read_text())[0]
    # The model still gives its stored sample, with the draws that its release made.
    model, generator = lmkiln.load("artifacts/model"), torch.Generator().manual_seed(0)
    ids = model.tokenizer.encode(sample["prompt"])
    for _ in range(8):
        logits = decoded_logits(model.module, ids, steps=1).double()
        weights = (logits / 0.8).softmax(0) * (logits >= logits.topk(50).values[-1])
        ids.append(int(torch.multinomial(weights, 1, generator=generator)))
    assert model.tokenizer.decode(ids) == sample["prompt"] + sample["text"]


@pytest.mark.slow
def test_a_finished_workspace_is_not_trained_again(release, old):
    workspace = Workspace(old / "finished")
    weights, scores = workspace.weights(), workspace.read("eval/metrics.json")
    if release == FIRST:  # its stages cannot start until a command has replaced them
        workspace.lmkiln("status")
    else:
        assert "Run again" in workspace.dvc("repro", code=255)
    assert stages_run(workspace.dvc("repro")) - CHEAP == REDONE[release]
    assert stages_run(workspace.lmkiln("run")) == set()
    for stage in ("download", "tokenizer", "tokenize"):  # whose formats have newer versions
        workspace.dvc("repro", "--single-item", "--force", stage)
    assert stages_run(workspace.dvc("repro", "train")) == set()
    assert workspace.weights() == weights
    assert workspace.read("eval/metrics.json")["val_loss"] == pytest.approx(scores["val_loss"])


@pytest.mark.slow
@pytest.mark.parametrize(("release", "has_lock"), [(FIRST, True), (SECOND, False)])
def test_a_clone_finds_the_model_in_shared_storage(old, has_lock):
    finished, clone = Workspace(old / "finished"), clone_of(old / "finished")
    if not has_lock:  # then it needs the text, to know the recipe
        (clone.root / "dvc.lock").unlink()
        for name in {"texts", "more"} & {x.name for x in finished.root.iterdir()}:
            shutil.copytree(finished.root / name, clone.root / name)
    assert stages_run(clone.lmkiln("run", "train")) <= {"tokenize"}
    assert clone.weights() == finished.weights()


@pytest.mark.slow
@pytest.mark.parametrize(("release", "is_elsewhere"), [(FIRST, False), (SECOND, True)])
def test_an_unfinished_run_goes_on(old, is_elsewhere):
    root, step = old / "unfinished", live_steps(old / "unfinished")
    workspace = clone_of(root) if is_elsewhere else Workspace(root)
    if not is_elsewhere:
        shutil.rmtree(old / "storage/resume")
    assert stages_run(workspace.lmkiln("run", "train")) <= {"tokenize", "tune", "train"}
    assert workspace.read("train/metrics.json")["resumed_from_step"] == step > 0
    assert len(read_log(workspace.root)) == 200
    assert mirror.stored_checkpoints(Remote(workspace.root)) == {}


@pytest.mark.slow
@pytest.mark.parametrize("release", [FIRST, pytest.param(SECOND, marks=pytest.mark.long)])
def test_a_run_of_the_journal_is_extended_from_where_it_ended(old):
    workspace = Workspace(old / "finished")
    workspace.lmkiln("set", "train.seed=3")
    (run,) = list_runs(workspace.root)
    workspace.lmkiln("extend", "10240", "--from", run.name)
    assert list_runs(workspace.root)[-1].metrics["resumed_from_step"] == 20
