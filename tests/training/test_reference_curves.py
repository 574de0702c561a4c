"""A recipe computes what it always has. Plans compared with each other could drift together."""

import json
from pathlib import Path

import pytest

from tests.training.curves import RUNS, curve

STORED = json.loads(Path(__file__).with_name("reference_curves.json").read_text())
# Later, at this tiny width, these magnify another CPU's rounding to a few thousandths.
STEADY_STEPS = {(arch, "muon"): 12 for arch in ("lfm2", "lfm2 copying", "speedrun2", "speedrun3")}


@pytest.mark.parametrize(("arch", "optimizer"), RUNS)
def test_the_loss_curve_is_the_stored_one(arch, optimizer, device):
    found, stored = curve(arch, optimizer, device), STORED[f"{arch} {optimizer}"]
    steady = STEADY_STEPS.get((arch, optimizer))
    assert found[:steady] == pytest.approx(stored[:steady], abs=1e-3)
    assert found == pytest.approx(stored, abs=3e-2)
