"""An extension from a finished run's outputs equals its recipe trained from the first step."""

from pathlib import Path

import pytest

from lmkiln.errors import LmkilnError
from lmkiln.model.config import ModelConfig
from lmkiln.model.store import load_weights
from lmkiln.plugins.plugin import Plugin
from lmkiln.training.config import TrainConfig
from lmkiln.training.loop import train
from lmkiln.training.results import OPTIMIZER_FILE, checkpoint_from
from tests.helpers import read_log
from tests.training.test_resume import CPU, advance, outcome, output

OWN = "own.py:make"
SOURCE = b"import torch\ndef make(model, config): return torch.optim.Adam(model.parameters(), 1e-2)"


@pytest.mark.slow
@pytest.mark.parametrize("state", ["kept", "reset"])
@pytest.mark.parametrize("optimizer", ["muon", OWN])
def test_going_on_equals_training_the_whole_lineage(optimizer, state, new_job):
    def job_of(steps, **keys):
        root, job = new_job(steps, train={"optimizer": optimizer, "keep": "best", **keys})
        plugins = {OWN: Plugin(entry=OWN, files={"own.py": SOURCE}, custom={})}
        return root, job.model_copy(update={"plugins": plugins if optimizer == OWN else {}})

    parent, job = job_of(8)
    train(job, CPU)
    lineage = [{"tokens": 8 * 256, "optimizer_state": state}]
    (extended, job), (whole, other) = (job_of(16, lineage=lineage) for _ in range(2))
    checkpoint_from(
        job, Path(parent, "artifacts/model"), parent / "artifacts/train", with_state=state == "kept"
    )
    advance(job, 3)
    train(job, CPU)
    train(other, CPU)
    assert outcome(extended) == outcome(whole)
    assert read_log(extended)[:8] == read_log(parent)
    assert [plan["from_step"] for plan in output(extended, "plans.json")["plans"]] == [0, 8, 11]
    if optimizer == "muon":
        counts = load_weights(extended / "artifacts/model" / OPTIMIZER_FILE)
        assert counts["adamw.embedding.step"] == (16 if state == "kept" else 8)


def test_adapters_go_on_unmerged(new_job):
    base, job = new_job(4)
    train(job, CPU)

    def job_of(steps, **keys):
        root, job = new_job(steps, train=keys)
        model = job.model.model_copy(update={"init": "base", "lora_rank": 2})
        return root, job.model_copy(update={"model": model, "base": str(base / "artifacts/model")})

    parent, job = job_of(4)
    train(job, CPU)
    (extended, job), (whole, other) = (job_of(8, lineage=[{"tokens": 1024}]) for _ in range(2))
    checkpoint_from(job, parent / "artifacts/model", parent / "artifacts/train", with_state=True)
    for each in (job, other):
        train(each, CPU)
    assert outcome(extended) == outcome(whole)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_each_run_of_a_lineage_keeps_its_settings_and_its_schedule(optimizer):
    model, keys = ModelConfig(), {"batch_tokens": 256, "optimizer": optimizer, "max_epochs": "none"}
    parent = TrainConfig(tokens=400 * 256, **keys).resolved(model)
    longer = TrainConfig(tokens=800 * 256, lineage=[{"tokens": 400 * 256}], **keys).resolved(model)
    assert longer.ancestor(0) == parent
    rates = [longer.lr_factor(step) for step in range(800)]
    assert rates[:400] == [parent.lr_factor(step) for step in range(400)]
    assert rates[400] < 0.15 and max(rates[400:]) == pytest.approx(0.55) and rates[-1] < 0.02


def test_an_extension_that_max_epochs_leaves_no_step_is_refused():
    keys = {"tokens": 10**6, "max_epochs": 4}
    settings = TrainConfig(**keys, lineage=[keys | {"tokens": 500_000}]).resolved(ModelConfig())
    assert settings.fitted({"": 200_000}, 256).segments == [range(244), range(244, 390)]
    with pytest.raises(LmkilnError, match=r"Raise train.tokens or train\.max_epochs"):
        settings.fitted({"": 100_000}, 256)
