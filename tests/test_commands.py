"""The commands that measure the machine."""

import json
import re
import subprocess
import sys

import pytest

from tests.helpers import Workspace

pytestmark = pytest.mark.slow


def test_doctor_and_plan_measure_without_downloading(tmp_path):
    workspace = Workspace.create(tmp_path / "w", "data.tokens=1000", "train.tokens=5120")
    assert "This machine can train." in workspace.lmkiln("doctor")
    output = workspace.lmkiln("plan", "--price", "2")
    assert "Measured on this machine" in output and re.search(r"epochs +5\.12", output)
    assert not (workspace.root / "artifacts").exists()
    assert "trying" in output and "trying" not in workspace.lmkiln("run", "tune")


def test_the_gpu_check_passes_at_small_size_without_dvc(tmp_path):
    for absent in ("dvc", "prefect", "ruamel", "pyarrow"):
        (tmp_path / f"{absent}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    command = [sys.executable, "-m", "lmkiln.selfcheck", "--small"]
    subprocess.run(command, cwd=tmp_path, check=True)
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    assert report["failures"] == []
    assert [row["verdict"] for row in report["kernels"]] == ["right"] * 7
    assert len({run["plan"]["micro_batch"] for run in report["runs"].values()}) == 3
    assert report["comparison"]["largest_loss_gap"] < 1e-3
    assert report["comparison"]["baseline_tokens_per_second"] > 0
