"""The commands that measure the machine."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.helpers import Workspace, wait_until

pytestmark = pytest.mark.slow


def test_doctor_and_plan_measure_without_downloading(tmp_path):
    workspace = Workspace.create(tmp_path / "w", "data.tokens=1000", "train.tokens=5120")
    assert "This machine can train." in workspace.lmkiln("doctor")
    output = workspace.lmkiln("plan", "--price", "2")
    assert "Measured on this machine" in output and re.search(r"epochs +5\.16", output)
    assert not (workspace.root / "artifacts").exists()
    assert "trying" in output and "trying" not in workspace.lmkiln("run", "tune")


@pytest.mark.long
def test_a_run_on_several_nodes_takes_over_the_trials_of_their_plan(tmp_path):
    workspace = Workspace.create(tmp_path / "w", NNODES="2")
    output = workspace.lmkiln("plan")
    assert "A prediction for 2 nodes" in output and "trying" in output
    workspace.variables |= {"NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    assert "trying" not in workspace.lmkiln("run", "tune")
    assert workspace.read("plan.json")["spreads"]


def hide(folder, *modules):
    for module in modules:
        (folder / f"{module}.py").write_text("raise ModuleNotFoundError(name=__name__)")


def read_report(folder):
    return json.loads((folder / "gpu-check.json").read_text())


def test_the_gpu_check_passes_at_small_size_without_dvc(tmp_path):
    hide(tmp_path, "dvc", "prefect", "ruamel", "pyarrow")
    subprocess.run([sys.executable, "-m", "lmkiln.selfcheck", "--small"], cwd=tmp_path, check=True)
    report = read_report(tmp_path)
    assert report["finished"] and report["failures"] == []
    assert {part["verdict"] for part in report["parts"].values()} == {"passed"}
    verdicts = [row["verdict"] for row in report["kernels"] if row["verdict"] != "not offered"]
    assert verdicts == ["right"] * 10
    runs = report["runs"]
    bounded = [run for name, run in runs.items() if name.startswith("within")]
    assert len({run["plan"]["micro_batch"] for run in (runs["unrestricted"], *bounded)}) == 3
    assert runs["sharded"]["plan"]["shard"] and runs["two processes"]["plan"]["processes"] == 2
    assert runs["2 pipeline stages"]["loss_gap"] + runs["2-way tensor parallel"]["loss_gap"] < 1e-3
    assert report["comparison"]["largest_loss_gap"] < 1e-3
    assert report["comparison"]["baseline_tokens_per_second"] > 0
    assert runs["fp8"]["loss_gap"] > 0 and report["comparison"]["fp8_times_bf16_speed"] > 0
    assert report["evaluation"]["val_bpb"] > 0 and len(report["generation"]) == 16
    assert any("mm" in row["name"] for row in report["profile"]["top"])


# No transformers; and under torchrun, the second rank adds nothing to any sum of gradients.
FAULTS = """
import os, sys
sys.modules["transformers"] = None
if os.environ.get("LOCAL_RANK") == "1":
    import torch, torch.distributed as dist
    def all_reduce(tensor, *arguments, real=dist.all_reduce, **keys):
        if tensor.dtype == torch.float32:
            tensor.zero_()
        return real(tensor, *arguments, **keys)
    dist.all_reduce = all_reduce
"""


@pytest.mark.long
def test_the_full_doctor_fails_on_a_second_gpu_that_sends_zeros(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    doctor = Workspace(tmp_path, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")
    output = doctor.lmkiln("doctor", "--full", code=1)
    assert "small form" in output and "Traceback" not in output
    assert "Not run: baseline: it needs transformers: pip install transformers" in output
    (failure,) = read_report(tmp_path)["failures"]
    assert failure.startswith("second GPU: its loss differs") and f"FAILED {failure}" in output


def test_a_killed_check_leaves_a_report_that_says_so(tmp_path):
    def kernels_are_done():
        written = (tmp_path / "gpu-check.json").exists()
        return written and read_report(tmp_path)["parts"]["kernels"]["verdict"] == "passed"

    command = [sys.executable, "-m", "lmkiln.selfcheck", "--small"]
    with subprocess.Popen(command, cwd=tmp_path) as check:
        wait_until(kernels_are_done, "the kernels' results")
        check.kill()
    report = read_report(tmp_path)
    assert not report["finished"] and "unfinished" in report["failures"][-1]
    assert any(row["verdict"] == "right" for row in report["kernels"])
