"""How parts end, and what the report makes of it."""

import json
import threading

import pytest

from lmkiln.cli import machine
from lmkiln.cli.main import main
from lmkiln.errors import Stopped
from lmkiln.selfcheck.report import SMALL, attempt, run_checks
from lmkiln.selfcheck.runs import NotRun


def raising(error):
    def part():
        raise error

    return part


def test_only_a_part_that_returns_has_passed():
    def verdict(part, left=60, patience=60):
        return attempt(part, left, patience).verdict

    forever = threading.Event().wait
    assert verdict(lambda: None) == "passed"
    assert verdict(raising(KeyError("plan"))) == "failed"
    assert verdict(raising(NotRun("it needs two GPUs"))) == "not run"
    assert verdict(forever, patience=0.01) == "failed"
    assert verdict(forever, left=0.01) == verdict(lambda: None, left=0) == "no time"
    with pytest.raises(KeyboardInterrupt):
        verdict(raising(Stopped()))


def test_every_part_that_found_no_time_is_a_failure(here):
    report = run_checks(SMALL, here, seconds=0)
    assert next(iter(report["parts"])) == "kernels"
    assert report["failures"] == [f"{name}: no time was left" for name in report["parts"]]


def test_a_gpu_that_torch_cannot_use_fails_the_full_doctor(here, tmp_path, monkeypatch):
    problem = "torch cannot use the NVIDIA GPU. Upgrade its driver."
    broken = here.machine.model_copy(update={"problems": [problem], "accelerators": []})
    probed = here.model_copy(update={"machine": broken, "accelerators": []})
    monkeypatch.setattr(machine, "discover", lambda: broken)
    monkeypatch.setattr(machine, "measure", lambda _: probed)
    monkeypatch.setattr("lmkiln.selfcheck.checks.Checks.parts", lambda _: {"sound": lambda: None})
    assert main(["doctor", "--full", "--out", str(tmp_path / "report.json")]) == 1
    assert json.loads((tmp_path / "report.json").read_text())["failures"] == [problem]
    assert main(["doctor", "--out", "report.json"]) == 2
