"""A user's own files through the real commands, and the stored results that were made from them."""

import json
import shutil
from itertools import islice

import pytest

from lmkiln.data.corpus.demo import demo_documents
from lmkiln.recipe.params_file import load_params
from lmkiln.pipeline.recipes import corrections_since, dvc_hash, recipe_text, recipe_texts
from lmkiln.workspace import lockfile
from tests.helpers import Workspace, conversations, stages_run, write_lines, write_texts


@pytest.mark.slow
def test_a_workspace_as_its_own_source_with_a_secret_and_a_quoted_validation_text(tmp_path):
    workspace = Workspace.create(tmp_path / "w", "data.source=.", "data.val_source=held.txt")
    (speech,) = islice(demo_documents(), 60, 61)
    (workspace.root / "speech.txt").write_text(speech)
    (workspace.root / "held.txt").write_text(speech[1000:3000].replace(" ", "\r\n"))
    (workspace.root / "prod.env").write_text("PASSWORD=swordfish")
    said = workspace.lmkiln("data")
    assert "private keys and credentials skipped: 1, the first at prod.env" in said
    assert "1 (2.0 KB) passages that validation has too, the first" in said
    assert list(workspace.read("text/manifest.json")["files"]) == ["held.txt", "speech.txt"]
    assert not stages_run(workspace.lmkiln("data"))


@pytest.mark.parametrize(
    ("keys", "stages"),
    [
        (["data.sampling=spread", "chat.source=demo"], set()),
        (["data.source=fineweb", "data.sampling=spread", "data.val_source=texts"], set()),
        (["data.source=texts"], set()),
        (["data.source=texts", "data.sampling=spread"], {"download", "tokenize"}),
        (["data.source=twice"], {"download", "tokenize"}),
        (["data.mix=[{name: a, source: texts}, {name: b, source: demo}]"], {"tokenize"}),
        (["chat.source=a.jsonl", "eval.tasks=[x=a.jsonl]"], {"conversations", "tasks"}),
    ],
)
def test_an_upgrade_checks_the_results_that_the_faults_could_reach(keys, stages, tmp_path):
    root = Workspace.create(tmp_path / "w").root
    shutil.copytree(write_texts(root / "texts"), root / "twice")
    shutil.copy(root / "twice/0.txt", root / "twice/0 (1).txt")
    write_lines(root / "a.jsonl", conversations(20))
    Workspace(root).set(*keys)
    recipes = {stage: json.loads(x) for stage, x in recipe_texts(load_params(root), root).items()}
    checked = {
        s for s in ("download", "conversations", "tasks") if "revision" in recipes[s]["code"]
    }
    assert checked | {s for s, x in recipes.items() if "validation" in x["settings"]} == stages


def test_a_correction_waits_for_a_machine_that_has_the_files(tmp_path):
    root, stage = Workspace.create(tmp_path / "w").root, "conversations"
    write_lines(root / "a.jsonl", conversations(20))
    Workspace(root).set("chat.source=a.jsonl", "data.encoding=cp1252")
    settings = json.loads(now := recipe_texts(load_params(root), root)[stage])["settings"]
    assert settings.pop("data") == {"encoding": "cp1252"}
    then = recipe_text(stage, settings, root, revision=1)
    recipe = {"path": f"artifacts/recipe/{stage}.json", "md5": dvc_hash(then)}
    lockfile.install(root, stage, {"cmd": f"exec python -m stages.{stage}", "deps": [recipe]})
    assert recipe_texts(load_params(root), root)[stage] == now
    assert "rejected replies" in corrections_since(stage, now, root)[0]
    (root / "a.jsonl").unlink()
    assert recipe_texts(load_params(root), root)[stage] == then
    assert not corrections_since(stage, then, root)
