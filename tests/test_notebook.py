"""The notebook's cells that only Colab and Kaggle need. test_manual.py runs the whole of it."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

NOTEBOOK = Path(__file__).parent.parent / "notebooks/train_and_chat.ipynb"

# For a Python without site-packages. The kernel has imported the clone, and an older chardet.
KERNEL = """
import pathlib, subprocess, sys
from importlib import metadata

def pip(line, **options):
    print(line[-2])
    pathlib.Path("site/lmkiln").mkdir()
    pathlib.Path("site/lmkiln/__init__.py").write_text("STATE = 'installed'")
    pathlib.Path("site/chardet.py").write_text("STATE = 'upgraded'")
    return subprocess.CompletedProcess(line, 0)

sys.path.append("site")
subprocess.run, metadata.version = pip, lambda name: "2.10.0"
import chardet, lmkiln
"""


def cells(*tags):
    book = json.loads(NOTEBOOK.read_bytes())["cells"]
    chosen = (cell for cell in book if {*tags} & {*cell["metadata"].get("tags", ())})
    return "".join("".join(cell["source"]) + "\n" for cell in chosen)


@pytest.mark.parametrize("given", ["", "lmkiln", "git+https://example.com/lmkiln"])
def test_a_clone_beside_the_notebook_is_not_taken_for_the_package(given, tmp_path):
    for name in ("lmkiln/pyproject.toml", "site/chardet.py"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    script = f"{KERNEL}NAME, LMKILN = 'mine', {given!r}\n{cells('storage', 'install')}"
    script += f"{cells('install')}import chardet, lmkiln; print(lmkiln.STATE, chardet.STATE)"
    said = subprocess.check_output([sys.executable, "-SBEc", script], cwd=tmp_path, text=True)
    source = given if "://" in given else str(tmp_path.resolve() / "lmkiln")
    assert said.splitlines() == [source, "installed upgraded"]


def test_drive_is_flushed_after_an_interruption_and_after_the_last_write(tmp_path, monkeypatch):
    calls, top = [], tmp_path / "drive"
    drive = SimpleNamespace(
        mount=lambda path: calls.append("mount"),
        flush_and_unmount=lambda: calls.append([path.name for path in top.rglob("*.zip")]),
    )
    files = SimpleNamespace(download=lambda path: calls.append(Path(path).is_relative_to(top)))
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(drive=drive, files=files))
    monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE", raising=False)

    def interrupted():
        raise KeyboardInterrupt

    (tmp_path / "w/artifacts/export/gguf").mkdir(parents=True)
    names = {"NAME": "mine", "workspace": SimpleNamespace(path=tmp_path / "w", run=interrupted)}
    exec(cells("storage").replace("/content/drive", str(top)), names)
    with pytest.raises(KeyboardInterrupt):
        exec(cells("train"), names)
    assert calls[-1] == []
    calls.clear()
    exec(cells("download"), names)
    assert calls == ["mount", ["mine.zip"], False], "the browser reads a copy that is not on Drive"
