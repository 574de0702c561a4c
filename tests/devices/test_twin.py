"""A device that is not the CPU gives the CPU's numbers, and finds no tensor left behind."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices.scenarios import RUNS, STOP_AFTER

TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 2e-2}


@pytest.fixture(scope="module")
def outcomes():
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.devices.scenarios"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_model_trains_resumes_evaluates_and_generates_as_on_the_cpu(name, outcomes):
    for outcome in outcomes[name]:
        if isinstance(outcome, str):
            pytest.fail(outcome, pytrace=False)
    (on_cpu, on_twin), precision = outcomes[name], RUNS[name][2].precision
    assert (on_twin["device"], on_twin["resumed_from_step"]) == ("twin", STOP_AFTER)
    for key in ("training", "evaluation"):
        assert on_twin[key] == pytest.approx(on_cpu[key], rel=TOLERANCES[precision])
    if precision == "fp32":
        assert on_twin["generation"] == on_cpu["generation"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "op"),
    [("stray_buffer", "index"), ("stray_total", "add_"), ("stray_in_backward", "div")],
)
def test_a_tensor_left_on_the_cpu_is_caught(name, op, outcomes):
    on_cpu, on_twin = outcomes[name]
    assert not isinstance(on_cpu, str), on_cpu
    assert f"MixedDevices: aten.{op}.Tensor has" in on_twin
