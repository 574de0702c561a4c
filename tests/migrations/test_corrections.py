"""Which results of f1ca3a4 are made again, since a fault that it had could reach them."""

import json
import shutil

import pytest

from lmkiln.files import text_md5
from lmkiln.migrations.recipes import released_recipes
from lmkiln.migrations.results import fault_of
from lmkiln.pipeline.recipes import recipe_texts
from lmkiln.recipe.params_file import load_params
from lmkiln.runner.editing import change_params
from tests.helpers import Workspace, conversations, write_lines, write_texts
from tests.interop.published import publish


@pytest.mark.parametrize(
    ("keys", "stages"),
    [
        (["data.sampling=spread", "chat.source=demo"], set()),
        (["data.source=fineweb", "data.sampling=spread", "data.val_source=texts"], set()),
        (["data.source=texts"], set()),
        (["data.source=texts", "data.sampling=spread"], {"download", "tokenize"}),
        (["data.source=twice"], {"download", "tokenize"}),
        (["data.mix=[{name: a, source: texts}, {name: b, source: demo}]"], {"tokenize"}),
        *(([f"data.source={x}"], {"download"}) for x in ("a.html", "a.wet", "wiki_00")),
        (["chat.source=a.jsonl", "eval.tasks=[x=a.jsonl]"], {"conversations", "tasks"}),
    ],
)
def test_an_upgrade_checks_the_results_that_the_faults_could_reach(keys, stages, tmp_path):
    root = Workspace.create(tmp_path / "w").root
    shutil.copytree(write_texts(root / "texts"), root / "twice")
    shutil.copy(root / "twice/0.txt", root / "twice/0 (1).txt")
    write_lines(root / "a.jsonl", conversations(20))
    for name in ("a.html", "a.wet", "wiki_00"):
        (root / name).write_text("Some text.")
    Workspace(root).set(*keys)
    texts = recipe_texts(load_params(root), root)
    faulty = {x for x in texts if any(old.fault for old in released_recipes(x, texts)[:1])}
    assert faulty == {*stages, "sample"}


def test_files_of_a_starting_model_that_no_release_listed_keep_its_results(pieces, tmp_path):
    root = Workspace.create(tmp_path / "w").root
    publish(root / "theirs", pieces)
    change_params(root, {"model.init": "theirs"})
    texts = recipe_texts(load_params(root), root)
    (old,) = released_recipes("base", texts)
    assert "generation_config.json" in texts["base"]
    assert list(json.loads(old.text)["settings"]["files"]) == [
        *("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
        "chat_template.jinja",
    ]


def test_a_machine_that_lacks_the_files_keeps_the_result(tmp_path):
    root, stage = Workspace.create(tmp_path / "w").root, "conversations"
    write_lines(root / "a.jsonl", conversations(20))
    Workspace(root).set("chat.source=a.jsonl", "data.encoding=cp1252")
    (old,) = released_recipes(stage, texts := recipe_texts(load_params(root), root))
    entry = {"deps": [{"path": f"artifacts/recipe/{stage}.json", "md5": text_md5(old.text)}]}
    assert fault_of(stage, entry, texts, root) == old.fault != ""
    (root / "a.jsonl").unlink()
    assert fault_of(stage, entry, texts, root) == ""
