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
    caches = ("cache", ".*_cache", "__pycache__")
    ignored = shutil.ignore_patterns(".git", ".venv*", ".tools", ".lmkiln", "artifacts", *caches)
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
    call(lmkiln, "run", cwd=root, PATH=os.defpath)
    assert (root / "artifacts/report.html").exists()  # its template is in the wheel
    schedule()

    # The next version changes a stage and the library, and no result.
    for name in ("stages/sample.py", "src/lmkiln/data/download.py"):
        (source / name).write_text(f"{(source / name).read_text()}RELEASE = 2\n")
    call(sys.executable, "-m", "lmkiln.recipe.code", cwd=source, PYTHONPATH="src")
    for arguments in (("init", "-q"), ("add", "."), ("commit", "-qm", "The next version")):
        call("git", *arguments, cwd=source)
    call(*install, "--reinstall-package", "lmkiln", f"lmkiln @ git+file://{source}")
    said = call(lmkiln, "run", cwd=root, PATH=os.defpath)
    assert "RELEASE" in (root / "stages/sample.py").read_text() and stages_run(said) == set()
    call(lmkiln, "init", tmp_path / "second", PATH=os.defpath)
    assert (tmp_path / "second/flows/pipeline.py").exists()
