"""Installs with no extras, in a clean environment that is never activated."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from lmkiln.workspace.template import template_folder
from tests.helpers import TINY, free_port, stages_run, wait_until
from tests.installing import UV, call, needs_uv

pytestmark = pytest.mark.slow


@needs_uv
def test_a_wheel_works_and_so_does_its_workspace_after_an_upgrade_from_git(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source, venv, root = tmp_path / "source", tmp_path / "venv", tmp_path / "w"
    ignored = shutil.ignore_patterns(".git", ".venv*", ".tools", ".lmkiln", "artifacts", "*cache*")
    shutil.copytree(template_folder(), source, ignore=ignored)
    pins = "constraints-cuda12.txt" if torch.__version__ < "2.11" else "constraints.txt"
    install = (UV, "pip", "install", "--quiet", "--python", venv, "-c", source / pins)
    call(UV, "build", "--wheel", "--quiet", "-o", tmp_path, cwd=source)
    call(UV, "venv", "--quiet", "--python", sys.executable, venv)
    call(*install, next(tmp_path.glob("*.whl")))
    lmkiln = venv / "bin/lmkiln"

    def schedule():
        command = [lmkiln, "schedule", "--port", str(free_port())]
        with (log := tmp_path / "log").open("w") as output:
            process = subprocess.Popen(
                command,
                cwd=root,
                stdout=output,
                stderr=output,
                env=os.environ | {"PATH": os.defpath},
            )
        try:
            wait_until(lambda: process.poll() is not None or "The UI is" in log.read_text(), "a UI")
        finally:
            process.terminate()
            process.wait()
        assert "The UI is at http://127.0.0.1:" in log.read_text(), log.read_text()

    call(lmkiln, "init", root, PATH=os.defpath)
    call(lmkiln, "set", *TINY, cwd=root, PATH=os.defpath)
    assert "bits per byte" in call(lmkiln, "run", cwd=root, PATH=os.defpath)
    schedule()

    # The next version renames a function that a stage calls, which changes no result.
    for name in ("stages/sample.py", "src/lmkiln/evaluation/samples.py"):
        text = (source / name).read_text()
        (source / name).write_text(
            text.replace("import sample", "import draw").replace(" sample(", " draw(")
        )
    call(sys.executable, "-m", "lmkiln.recipe.shipped", cwd=source, PYTHONPATH="src")
    for arguments in (("init", "-q"), ("add", "."), ("commit", "-qm", "Rename a function")):
        call("git", *arguments, cwd=source)
    call(*install, "--reinstall-package", "lmkiln", f"lmkiln @ git+file://{source}")
    said = call(lmkiln, "run", cwd=root, PATH=os.defpath)
    assert "Updated stages/sample.py" in said and stages_run(said) == set()
    call(lmkiln, "init", root := tmp_path / "second", PATH=os.defpath)
    schedule()
