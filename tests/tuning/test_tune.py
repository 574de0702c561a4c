"""Real trials, in real processes."""

import json
import os
import re
import signal
import tempfile

import pytest
import torch

from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.plan import HardwareConfig, Plan
from lmkiln.model.config import ModelConfig
from lmkiln.report import writing
from lmkiln.training.config import TrainConfig
from lmkiln.training.optimizer import Optimizer
from lmkiln.training.step import Trainer
from lmkiln.tuning import trial
from lmkiln.tuning.estimate import predict_memory
from lmkiln.tuning.search import DoesNotFit
from lmkiln.tuning.tune import current_tuning, read_tuning, tune
from lmkiln.tuning.workload import workload_of
from tests.helpers import ARCHS, Workspace

WORKLOAD = workload_of(
    ModelConfig(arch="modern", layers=2, width=64, context=64), TrainConfig(batch_tokens=512), 300
)
QUICK = HardwareConfig(tune_seconds=0, matmul="default")


def faulty(workload, plan, reference, rank):
    """One kernel crashes; the update has no room above 4 sequences, and validation none above 2."""

    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    if plan.attention == "strips":
        os.kill(os.getpid(), signal.SIGSEGV)
    if plan.micro_batch > 4:
        Optimizer.step = refuse
    if plan.micro_batch > 2:
        Trainer.validate = refuse
    return trial.measure(workload, plan, reference, rank)


def test_faults_cost_one_trial_each_and_are_recorded(here, tmp_path):
    tuning = tune(WORKLOAD, QUICK.model_copy(update={"precision": "fp32"}), here, faulty)
    tried = [t for t in tuning.trials if t.verdict != "skipped"]
    assert [(t.plan.attention, t.plan.micro_batch, t.verdict) for t in tried] == [
        ("strips", 8, "failed"),
        ("flash", 8, "out of memory"),
        ("flash", 4, "out of memory"),
        ("flash", 2, "chosen"),
    ]
    assert tried[-1].tokens_per_second > 0 and tried[-1].memory_bytes > 0 and tried[-1].error < 1e-4
    assert "SIGSEGV" in tried[0].reason
    tuning.write(tmp_path / "plan.json")
    assert read_tuning(tmp_path / "plan.json") == tuning


def test_memory_gb_is_honoured_on_a_cpu_with_several_processes(here):
    pins = QUICK.model_copy(update={"precision": "fp32", "memory_gb": 0.005, "processes": 2})
    tuning = tune(WORKLOAD, pins, here)
    (chosen,) = (t for t in tuning.trials if t.verdict == "chosen")
    assert chosen.plan.micro_batch < 4
    assert chosen.memory_bytes <= 0.005 * 2**30


@pytest.mark.slow
def test_a_sharded_plan_is_checked_and_measured_like_any_other(here):
    pins = HardwareConfig(tune_seconds=0, precision="bf16", shard=True, processes=3, micro_batch=1)
    trial = tune(WORKLOAD, pins, here).trials[0]
    assert (trial.verdict, trial.plan.shard, trial.plan.reduce_once) == ("chosen", True, True)
    assert trial.error < 3e-2


@pytest.mark.slow
@pytest.mark.long
def test_a_run_compiles_nothing_that_its_trial_has(tmp_path):
    variables = {"LMKILN_CACHE": str(tmp_path / "cache")}
    # As importing torch's compiler leaves it, for every child to inherit.
    variables["TORCHINDUCTOR_CACHE_DIR"] = f"{tempfile.gettempdir()}/torchinductor_user"
    workspace = Workspace.create(tmp_path / "w", "hardware.compile=true", **variables)

    def graphs():
        return set(tmp_path.rglob("fxgraph/*/*"))

    workspace.lmkiln("run", "tune")
    after_trial = graphs()
    assert after_trial and all(tmp_path / "cache" in path.parents for path in after_trial)
    workspace.lmkiln("run", "train")
    assert graphs() == after_trial


def test_a_model_that_cannot_fit_is_recorded_and_raised_only_for_training(here):
    tuning = tune(WORKLOAD, HardwareConfig(memory_gb=0.0001), here)
    with pytest.raises(DoesNotFit, match=r"raise hardware\.memory_gb"):
        tuning.require_plan()


@pytest.mark.parametrize(
    ("keys", "named"), [({"context": 2**20}, "model.context"), ({"width": 2**20}, "model.width")]
)
def test_a_model_far_beyond_any_memory_is_refused_by_its_key(keys, named, here):
    model = ModelConfig(layers=2, **keys)
    tuning = tune(workload_of(model, TrainConfig(batch_tokens=model.context), 300), QUICK, here)
    with pytest.raises(DoesNotFit, match=named):
        tuning.require_plan()


def test_a_plan_stored_before_its_newer_keys_existed_opens(here, tmp_path):
    alone = QUICK.model_copy(update={"processes": 1})
    tuning, path = tune(WORKLOAD, alone, here), tmp_path / "plan.json"
    tuning.write(path)
    newer = r' *"(reduce_once|tensor_parallel|pipeline_parallel)": (false|1),\n'
    older = json.loads(re.sub(newer, "", path.read_text()))
    del older["layouts"], older["spreads"]
    path.write_text(json.dumps(older))
    assert "_parallel" not in path.read_text() and read_tuning(path) == tuning
    assert writing._plan(json.loads(path.read_text())) == tuning.plan


def test_another_machines_plan_is_not_used(here, tmp_path):
    tuning, path = tune(WORKLOAD, QUICK, here), tmp_path / "plan.json"
    odd = tuning.plan.but(micro_batch=7)
    tuning.model_copy(update={"plan": odd}).write(path)
    assert current_tuning(path, WORKLOAD, QUICK, here).plan == odd
    tuning.model_copy(update={"plan": odd, "fingerprint": "elsewhere"}).write(path)
    assert current_tuning(path, WORKLOAD, QUICK, here).plan == tuning.plan


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("keys", [{}, {"recompute": True}, {"precision": "bf16"}], ids=str)
def test_predicted_memory_is_near_the_allocators_peak(arch, keys, monkeypatch):
    monkeypatch.setattr(trial, "seconds_each", lambda *_, **__: 1.0)
    model = ModelConfig(arch=arch, layers=3, context=128)
    workload = workload_of(model, TrainConfig(batch_tokens=512), 1000)
    plan = Plan(micro_batch=4, attention="flash", **keys)
    measured = trial._time_step(workload, plan, Rank(torch.device("cpu"))).memory_bytes
    assert predict_memory(workload, plan) == pytest.approx(measured, rel=0.15)
