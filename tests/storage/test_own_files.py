"""The user's folder as part of the recipe, through real DVC."""

import shutil
from itertools import islice

import pytest

from lmkiln.data.corpus.demo import demo_documents
from tests.helpers import Workspace, stages_run, stale_stages


@pytest.mark.slow
def test_files_make_the_stage_stale_and_results_outlive_the_folder(tmp_path):
    first, second, third = (Workspace.create(tmp_path / name) for name in ("1", "2", "3"))
    assert "fineweb?" in first.lmkiln("set", "data.source=finewb", code=2)
    (folder := first.root / "my textes").mkdir()
    for name, speech in zip("abc", demo_documents(), strict=False):
        (folder / f"{name}.txt").write_text(speech)
    for workspace in (first, second, third):
        workspace.set("data.source=my textes")
    assert "data.source" in second.lmkiln("run", code=2)

    first.lmkiln("remote", str(tmp_path / "storage"))
    first.lmkiln("run", "download")
    (folder / "a.txt").write_text("A new text. " * 999)
    (folder / "b.txt").rename(folder / "d.txt")
    (folder / ".DS_Store").write_text("never read")
    assert stale_stages(first)["download"] == "a.txt edited; b.txt removed; d.txt added"
    assert stages_run(first.lmkiln("run", "tokenizer")) == {"download", "tokenizer"}

    for workspace in (second, third):
        shutil.copy(first.root / ".dvc/config", workspace.root / ".dvc")
    refusal = second.lmkiln("run", "tokenizer", code=2)
    assert "my textes" in refusal and "dvc.lock" in refusal

    # Another project, on the same remote, whose folder has the same name.
    other = Workspace(shutil.copytree(second.root, tmp_path / "other"))
    (other.root / "my textes").mkdir()
    (other.root / "my textes/a.txt").write_text(next(demo_documents()).upper())
    other.lmkiln("run", "download")

    shutil.copy(first.root / "dvc.lock", second.root)
    assert stages_run(second.lmkiln("run", "tokenizer")) == set()
    assert second.read("tokenizer/tokenizer_info.json") == first.read(
        "tokenizer/tokenizer_info.json"
    )
    second.set("data.val_tokens=2K")
    refusal = second.lmkiln("run", "download", code=2)
    assert "d.txt" in refusal

    shutil.copy(first.root / "dvc.lock", third.root)
    third.dvc("pull", "base", "download", "clean", "tokenizer")
    assert stages_run(third.dvc("repro", "tokenizer")) == set()


@pytest.mark.slow
def test_a_workspace_as_its_own_source_with_a_secret_and_a_quoted_validation_text(tmp_path):
    workspace = Workspace.create(tmp_path / "w", "data.source=.", "data.val_source=held.txt")
    (speech,) = islice(demo_documents(), 60, 61)
    (workspace.root / "speech.txt").write_text(speech)
    (workspace.root / "held.txt").write_text(speech[1000:3000].replace(" ", "\r\n"))
    (workspace.root / "prod.env").write_text("PASSWORD=swordfish")
    said = workspace.lmkiln("data")
    assert "prod.env" in said and "2.0 KB" in said
    assert list(workspace.read("text/manifest.json")["files"]) == ["held.txt", "speech.txt"]
    assert not stages_run(workspace.lmkiln("data"))
