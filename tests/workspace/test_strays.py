"""No command deletes or overwrites a file that lmkiln did not write."""

import shutil

import pytest

from lmkiln.cli.main import main
from lmkiln.errors import LmkilnError
from lmkiln.recipe.params_file import load_params
from tests.helpers import Workspace, stages_run


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("name", ["artifacts/model/a.bin", "summary/metrics.json", "dvc.lock"])
def test_init_refuses_a_folder_whose_files_a_run_would_replace(tmp_path, name, capsys):
    mine = put(tmp_path / name)
    assert main(["init", str(tmp_path)]) == 2
    assert name.partition("/")[0] in capsys.readouterr().err
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [mine]


def test_a_file_among_the_outputs_is_refused_and_an_edited_one_is_set_aside(tmp_path):
    workspace = Workspace.create(tmp_path / "w")
    text = workspace.root / "artifacts/text"
    mine = put(workspace.root / "artifacts/model/mine.bin")
    assert "artifacts/model/mine.bin" in workspace.lmkiln("run", code=2) and not text.exists()
    mine.unlink()
    workspace.lmkiln("run", "download")
    made = (text / "manifest.json").read_text()

    mine = put(text / "notes.txt")
    assert "artifacts/text/notes.txt" in workspace.lmkiln("run", "download", code=2)
    mine.rename(text / ".DS_Store")
    (text / "manifest.json").unlink()  # it may be a link into the cache
    put(text / "manifest.json")
    assert stages_run(workspace.lmkiln("run", "download")) == set()
    (kept,) = workspace.root.glob(".lmkiln/edited/*/artifacts/text/manifest.json")
    assert (kept.read_text(), (text / "manifest.json").read_text()) == ("mine", made)

    for lost in (".dvc/cache", ".lmkiln/ran"):  # dvc.lock still tells that they are lmkiln's
        shutil.rmtree(workspace.root / lost)
    assert stages_run(workspace.lmkiln("run", "download")) == set()


def test_what_a_failed_stage_has_left_is_its_own(tmp_path):
    workspace = Workspace.create(tmp_path / "w")
    stage = workspace.root / "stages/base.py"
    sound = stage.read_text()
    stage.write_text(sound.replace("its work\n", "its work\n    raise OSError('Disk full')\n"))
    workspace.dvc("repro", "base", code=255)
    assert (workspace.root / "artifacts/base/origin.json").exists()
    stage.write_text(sound)
    workspace.lmkiln("run", "base")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("scale", "scaling.json"),
        ("scale --out notes.html", "notes.html"),
        ("doctor --full", "gpu-check.json"),
    ],
)
def test_a_page_or_report_does_not_replace_another_file(
    tmp_path, monkeypatch, capsys, command, name
):
    monkeypatch.chdir(Workspace.create(tmp_path).root)
    mine = put(tmp_path / name)
    assert main(command.split()) == 2
    assert name in capsys.readouterr().err and mine.read_text() == "mine"


@pytest.mark.parametrize("item", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_that_stand_for_billions_of_values_are_refused(tmp_path, item):
    levels = (f"  a{n + 1}: &a{n + 1} {item.format(', '.join([f'*a{n}'] * 9))}" for n in range(11))
    put(tmp_path / "params.yaml", "\n".join(["custom:", "  a0: &a0 {x: 1}", *levels]))
    with pytest.raises(LmkilnError, match=r"params\.yaml: its aliases"):
        load_params(tmp_path)
    put(tmp_path / "params.yaml", "train: {seed: &seed 7}\nsample: {seed: *seed}")
    assert load_params(tmp_path).sample.seed == 7
