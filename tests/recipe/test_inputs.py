"""A result is never filed under files other than those that it was made from."""

import json
import shutil
import signal

import pytest

from lmkiln.errors import LmkilnError
from lmkiln.pipeline.recipes import recipe_texts
from lmkiln.recipe.params_file import load_params
from lmkiln.recipe.sharing import require_needs
from lmkiln.report.reproducing import reproducing_command
from tests.helpers import (
    Workspace,
    conversations,
    corpus_documents,
    ejected_source,
    live_steps,
    random_model,
    stages_run,
    stale_stages,
    stored,
    wait_until,
    write_lines,
    write_recipes,
    write_texts,
)

SOURCES = """
def plain(config):
    yield from (f"{n} is a plain document." for n in range(500))

def worded(config):
    word = open("word.txt").read()
    yield from (f"{n} is {word}." for n in range(500))
"""


@pytest.fixture
def workspace(tmp_path):
    return Workspace.create(tmp_path / "w")


def run_stage(workspace, stage, code=0):
    return workspace.call("python", "-m", f"stages.{stage}", code=code)


def recipes(workspace):
    return recipe_texts(load_params(workspace.root), workspace.root)


def with_every_source(workspace, tokenizer, folder):
    """Name a file of the user's for each key that takes one. Returns each stage's file."""
    folder.mkdir()
    talk = [{"messages": turns} for turns in conversations(40)]
    model = stored(random_model("llama", 600), tokenizer, folder / "acme-model")
    files = {
        "conversations": write_lines(folder / "acme-chats.jsonl", talk),
        "tasks": write_lines(folder / "acme-task.jsonl", talk[:5]),
        "base": model / "config.json",
        "download": write_texts(folder / "acme-texts") / "0.txt",
    }
    (folder / "acme-held.txt").write_text("Text that is held out. " * 50)
    workspace.lmkiln(
        "set",
        f"model.init={model}",
        f"chat.source={files['conversations']}",
        f"eval.tasks=[mine={files['tasks']}]",
        f"data.source={folder / 'acme-texts'}",
        f"data.val_source={folder / 'acme-held.txt'}",
    )
    write_recipes(workspace.root)
    return files


def test_a_file_that_changes_after_the_recipe_fails_its_stage(workspace, tokenizer, tmp_path):
    for stage, file in with_every_source(workspace, tokenizer, tmp_path / "own").items():
        file.write_bytes(file.read_bytes() + b"\n")
        assert "acme-" in run_stage(workspace, stage, code=2)


def test_a_file_that_is_changed_and_put_back_meanwhile_fails_its_stage(workspace):
    write_lines(workspace.root / "t.jsonl", [{"text": "Some text to score."}])
    workspace.set("eval.tasks=[mine=t.jsonl]")
    stage = workspace.root / "stages/tasks.py"
    editor = """    import subprocess; subprocess.run("cp t.jsonl u; cp u t.jsonl", shell=True)\n"""
    stage.write_text(stage.read_text().replace("    run_built_in(", editor + "    run_built_in("))
    write_recipes(workspace.root)
    assert "t.jsonl" in run_stage(workspace, "tasks", code=2)


def test_what_is_shared_names_no_file_and_asks_for_each_by_hash(workspace, tokenizer, tmp_path):
    with_every_source(workspace, tokenizer, own := tmp_path / "own")
    texts = recipes(workspace)
    settings = json.loads(texts["report"])["settings"]
    command = reproducing_command(settings | {"custom": {"table": str(own / "acme.csv")}})
    assert not any("acme" in x or "0.txt" in x for x in (texts["export"], texts["report"], command))

    needs = [f"{name}={digest}" for name, digest in settings["files"].items()]
    with pytest.raises(LmkilnError, match=r"inputs/chat\.jsonl"):
        require_needs(tmp_path, needs)
    (tmp_path / "inputs").mkdir()
    for old, new in {
        "chats.jsonl": "chat.jsonl",
        "task.jsonl": "task-mine.jsonl",
        "model": "model",
        "texts": "data",
        "held.txt": "data-val_source.txt",
    }.items():
        (own / f"acme-{old}").rename(tmp_path / "inputs" / new)
    require_needs(tmp_path, needs)
    assert len(needs) == 5


READERS = {
    "at import": ("open('lab/a.txt').read()", "lab/a.txt"),
    "pathlib": ("from pathlib import Path; Path('lab/a.txt').absolute().read_bytes()", "lab/a.txt"),
    "numpy": ("import numpy; numpy.loadtxt('lab/a.txt')", "lab/a.txt"),
    "a hidden import": ("import sys; sys.path.append('lab'); import hidden", "lab/hidden.py"),
    "a missing file": ("try: open('lab/new.txt')\nexcept OSError: pass", "lab/new.txt"),
    "a glob": ("import glob; glob.glob('*.txt', root_dir='lab')", "lab/new.txt"),
    "a listing": ("from pathlib import Path; list(Path('lab').iterdir())", "lab/new.txt"),
    "a walk": ("import os; list(os.walk('lab'))", "lab/deep/new.txt"),
}


@pytest.mark.parametrize(("reader", "name"), READERS.values(), ids=READERS)
def test_a_file_that_the_users_code_opens_joins_the_recipe(workspace, reader, name):
    root = workspace.root
    (root / "lab/deep").mkdir(parents=True)
    for file in ("a.txt", "hidden.py"):
        (root / "lab" / file).write_text("1")
    (root / "helper.py").write_text(
        f"{reader}\nprint(1, file=open('own.log', 'w'))\nopen('own.log')"
    )
    stage = root / "stages/tasks.py"
    stage.write_text("import helper\n" + stage.read_text())
    write_recipes(root)
    run_stage(workspace, "tasks")
    ran_with = (root / "artifacts/recipe/tasks.json").read_text()
    (root / "own.log").write_text("not an input")
    (root / "notes.md").write_text("nor is this")
    assert recipes(workspace)["tasks"] == ran_with
    (root / name).write_text("2")
    assert recipes(workspace)["tasks"] != ran_with


@pytest.mark.slow
@pytest.mark.parametrize("is_declared", [False, True])
def test_a_source_is_made_again_when_its_file_is_edited(workspace, tmp_path, is_declared):
    root = workspace.root
    (root / "mine.py").write_text(SOURCES)
    mix = [{"name": x, "source": f"mine.py:{x}", "val_tokens": 50} for x in ("plain", "worded")]
    workspace.set(f"data.mix={json.dumps(mix)}")
    if is_declared:
        recipe, graph = "      - artifacts/recipe/download.json\n", root / "dvc.yaml"
        graph.write_text(graph.read_text().replace(recipe, f"{recipe}      - word.txt\n"))
    workspace.lmkiln("remote", str(tmp_path / "storage"))
    for word, ran in (("old", {"download"}), ("old", set()), ("new", {"download"})):
        (root / "word.txt").write_text(word)
        assert stages_run(workspace.lmkiln("run", "download")) == ran
        assert word in corpus_documents(root / "artifacts/text/worded", "train")[0]

    if not is_declared:
        local = shutil.ignore_patterns(".lmkiln", "artifacts", "cache", "dvc.lock")
        other = Workspace(shutil.copytree(root, tmp_path / "other", ignore=local))
        (other.root / "word.txt").write_text("old")
        assert stages_run(other.lmkiln("run", "download")) == set()
        assert "old" in corpus_documents(other.root / "artifacts/text/worded", "train")[0]


@pytest.mark.slow
@pytest.mark.parametrize("is_declared", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_run_resumes_only_with_the_files_that_it_began_with(workspace, is_declared):
    root = workspace.root
    reading = "\n\ndef scale():\n    return float(open('scale.txt').read())\n\n\nscale()\n"
    (root / "net.py").write_text(ejected_source("llama") + reading)
    (root / "scale.txt").write_text("1")
    workspace.set("model.arch=net.py:Model", "export.formats=[]", "train.tokens=76800")
    if is_declared:
        recipe, graph = "      - artifacts/recipe/train.json\n", root / "dvc.yaml"
        graph.write_text(graph.read_text().replace(recipe, f"{recipe}      - scale.txt\n"))
    with workspace.start("lmkiln", "run", "train") as process:
        wait_until(lambda: process.poll() is not None or live_steps(root) > 3, "steps")
        process.send_signal(signal.SIGTERM)
        process.communicate()
    stopped_at = live_steps(root)

    for scale, first_step in (("2", 0), ("1", stopped_at)):
        (root / "scale.txt").write_text(scale)
        assert "train" in stages_run(workspace.lmkiln("run", "train"))
        assert workspace.read("train/metrics.json")["resumed_from_step"] == first_step
    assert stopped_at > 0 and "train" not in stages_run(workspace.lmkiln("run", "train"))
    (root / "scale.txt").write_text("3")
    assert "scale.txt" in stale_stages(workspace)["train"]
