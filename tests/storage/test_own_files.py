"""The user's folder as part of the recipe, through real DVC."""

import shutil

import pytest

from lmkiln.data.corpus.demo import demo_documents
from tests.helpers import Workspace, stages_run


@pytest.mark.slow
def test_files_make_the_stage_stale_and_results_outlive_the_folder(tmp_path):
    first, second, third = (Workspace.create(tmp_path / name) for name in ("1", "2", "3"))
    assert "Did you mean fineweb?" in first.lmkiln("set", "data.source=finewb", code=2)
    (folder := first.root / "my textes").mkdir()
    for name, speech in zip("abc", demo_documents(), strict=False):
        (folder / f"{name}.txt").write_text(speech)
    for workspace in (first, second, third):
        workspace.set("data.source=my textes")
    assert "no result made from it is known" in second.lmkiln("run", code=2)

    first.lmkiln("remote", str(tmp_path / "storage"))
    first.lmkiln("run", "download")
    (folder / "a.txt").write_text("A new text. " * 999)
    (folder / "b.txt").rename(folder / "d.txt")
    (folder / ".DS_Store").write_text("never read")
    assert "a.txt edited; b.txt removed; d.txt added\n" in first.lmkiln("status")
    assert stages_run(first.lmkiln("run", "tokenizer")) == {"download", "tokenizer"}

    for workspace in (second, third):
        shutil.copy(first.root / ".dvc/config", workspace.root / ".dvc")
    refusal = second.lmkiln("run", "tokenizer", code=2)
    assert "my textes: no such path" in refusal and "dvc.lock" in refusal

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
    assert "is not on this machine, and no stored result" in refusal and "d.txt" in refusal

    shutil.copy(first.root / "dvc.lock", third.root)
    third.dvc("pull", "base", "download", "clean", "tokenizer")
    assert stages_run(third.dvc("repro", "tokenizer")) == set()
