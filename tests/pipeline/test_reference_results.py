"""Recipes do not name the library's code, so these stored results are what checks it."""

import json
from pathlib import Path

import pytest

from tests.pipeline.reference import revision_of, stage_results

STORED = json.loads(Path(__file__).with_name("reference_results.json").read_text())


@pytest.fixture(scope="module")
def computed(tmp_path_factory):
    return stage_results(tmp_path_factory.mktemp("reference") / "w")


@pytest.mark.parametrize("stage", STORED)
def test_a_stage_computes_what_its_revision_always_has(stage, computed):
    assert revision_of(stage) == STORED[stage]["revision"], "store the new revision's result"
    assert computed[stage] == pytest.approx(STORED[stage]["result"], abs=1e-3), (
        f"{stage} computes something else now. New mathematics needs a new key; the correction of "
        "a wrong result needs an entry in its Settings.corrections."
    )
