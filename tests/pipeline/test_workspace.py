"""A workspace through an upgrade, its scratch copy, and what accompanies a run."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from lmkiln.cli.main import main
from lmkiln.errors import LmkilnError
from lmkiln.experiments.experiment import prepare_scratch
from lmkiln.experiments.sweep import grid
from lmkiln.pipeline.loggers import logged
from lmkiln.pipeline.recipes import recipe_texts
from lmkiln.recipe.params import LoggingConfig
from lmkiln.recipe.params_file import load_params
from lmkiln.report.reproducing import reproducing_command
from lmkiln.workspace import dvc, template
from tests.helpers import Workspace


def test_an_upgrade_replaces_untouched_files_and_keeps_edited_ones(tmp_path, monkeypatch, capsys):
    root, newer = Workspace.create(tmp_path / "w").root, tmp_path / "newer"
    shutil.copytree(root, newer)
    for name in ("stages/train.py", "stages/sample.py", "stages/extra.py", "params.yaml"):
        (newer / name).write_text("# newer")
    for name in ("stages/sample.py", "stages/tune.py"):
        (root / name).write_text("# mine")
    params = (root / "params.yaml").read_text()
    monkeypatch.setattr(template, "template_folder", lambda: newer)
    template.update_files(root)
    names = ("train.py", "extra.py", "sample.py.new", "sample.py", "tune.py")
    assert [(root / "stages" / x).read_text() for x in names] == ["# newer"] * 3 + ["# mine"] * 2
    assert (root / "params.yaml").read_text() == params
    template.update_files(root)  # it warns until the file is merged
    (root / "stages/sample.py.new").unlink()
    template.update_files(root)
    assert capsys.readouterr().err.count("stages/sample.py.new") == 2


def reported(root):
    return json.loads(recipe_texts(load_params(root), root)["report"])["settings"]


def test_the_scratch_copy_shares_the_cache_and_a_relative_remote(tmp_path):
    root = Workspace.create(tmp_path / "w").root
    dvc.ask(root, "remote", "add", "--default", "near", "../storage")
    before = (root / "params.yaml").read_bytes()
    scratch = prepare_scratch(root, "tinystories-15m", {"train.lr": 0.5})
    assert (load_params(scratch).model.width, load_params(scratch).train.lr) == (384, 0.5)
    assert Path(dvc.ask(scratch, "cache", "dir").strip()) == root / ".dvc/cache"
    assert str(tmp_path / "storage") in dvc.ask(scratch, "remote", "list").replace("\n", "")
    with pytest.raises(LmkilnError, match=r"train\.lr\?"):
        prepare_scratch(root, None, {"train.lrr": 1})
    assert (root / "params.yaml").read_bytes() == before


def test_a_grid_is_every_combination_of_valid_values():
    assert grid(["train.lr=0.01,2e-2", "eval.tasks=[],[piqa, lambada]"]) == [
        {"train.lr": lr, "eval.tasks": tasks}
        for lr in (0.01, 0.02)
        for tasks in ([], ["piqa", "lambada"])
    ]
    for wrong in (["train.lr=0.1,fast"], ["train.lr="], ["train.lr=1", "train.lr=2"]):
        with pytest.raises(LmkilnError, match=r"train\.lr"):
            grid(wrong)


def test_the_reports_command_gives_the_same_recipe(tmp_path, monkeypatch):
    first = Workspace.create(
        tmp_path / "first", "train.lr=1e-5", """sample.prompts=["it's: \\n", "true"]"""
    )
    recipe = reported(first.root)
    monkeypatch.chdir(tmp_path)
    lines = reproducing_command(recipe).replace("\\\n", "").split(" &&\n")
    assert main(shlex.split(lines[0])[1:3]) == 0
    monkeypatch.chdir("again")
    assert main(shlex.split(lines[2])[1:]) == 0
    assert reported(Path()) == recipe


def test_a_failing_logger_only_warns(tmp_path, capfd):
    (tmp_path / ".lmkiln").write_text("a file, where a folder is needed")
    with logged(LoggingConfig(tensorboard=True), tmp_path, tmp_path, {}):
        pass
    assert "warning: Logging to tensorboard" in capfd.readouterr().out
