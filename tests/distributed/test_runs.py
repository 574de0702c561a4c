"""Whole runs in each layout: the loss curve of one process, and checkpoints that any can resume."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from threading import Event, Thread

import psutil
import pytest
import torch
from safetensors.torch import load_file

from lmkiln.checkpoint.folder import MANIFEST, CheckpointConfig
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import Stopped
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.pipeline.plans import training_job
from lmkiln.selfcheck.runs import write_synthetic_data
from lmkiln.training import state
from lmkiln.training.config import TrainConfig
from lmkiln.training.launch import launch
from lmkiln.training.loop import train
from lmkiln.tuning.trial import trial_trainer
from lmkiln.tuning.workload import workload_of
from lmkiln.workspace import paths
from tests.distributed.layouts import LAYOUTS, on_ranks
from tests.helpers import read_log, wait_until

ALONE = Rank(torch.device("cpu"))
# Five layers and seven sequences divide evenly between no stages and no ranks.
MODELS = {
    "muon": ModelConfig(arch="modern", layers=5, heads=8, kv_heads=4, width=32, context=16),
    "adamw": ModelConfig(arch="gpt2", layers=5, heads=4, width=32, context=16),  # a tied head
}


@pytest.fixture(scope="module")
def new_job(tmp_path_factory, here):
    def make(optimizer, model=None, steps=100, **train):
        write_synthetic_data(root := tmp_path_factory.mktemp("job"), 300, 20_000, 150)
        model = model or MODELS[optimizer]
        lengths = {"tokens": steps * 7 * model.context, "batch_tokens": 7 * model.context}
        config = TrainConfig(optimizer=optimizer, clip=0.5, **lengths | train)
        return root, training_job(model, config.resolved(model), Plan(micro_batch=7), here, root)

    return make


def run(job, layout, steps, rank):
    """Train in a layout, to the end or for so many steps."""
    state.SPILLED_BYTES, calls = 1024, count()
    job = job.model_copy(update={"plan": Plan(micro_batch=2, **layout)})
    with suppress(Stopped):
        train(job, rank, lambda: next(calls) == steps)


def require_same_run(root, reference):
    ours, theirs = read_log(root), read_log(reference)
    assert len(ours) == len(theirs) and theirs[-1]["loss"] < theirs[0]["loss"] - 1
    assert any(row["grad_norm"] > 0.5 for row in theirs), "some steps are clipped"
    for key in ("loss", "val_loss"):
        wanted = [row.get(key) for row in theirs]
        assert [row.get(key) for row in ours] == pytest.approx(wanted, abs=1e-3)
    for file in ("model.safetensors", "optimizer.safetensors"):
        found, wanted = (load_file(each / paths.MODEL / file) for each in (root, reference))
        assert {n: x.shape for n, x in found.items()} == {n: x.shape for n, x in wanted.items()}
    found, wanted = (
        load_file(each / paths.MODEL / "model.safetensors") for each in (root, reference)
    )
    for name in (name for name in wanted if wanted[name].ndim == 2):
        assert (found[name] - wanted[name]).norm() < 0.02 * wanted[name].norm(), name


@pytest.mark.slow
def test_each_layout_resumes_the_checkpoint_of_another(new_job):
    (root, job), (reference, plain) = new_job("muon", steps=30), new_job("muon", steps=30)
    train(plain, ALONE)
    four = [LAYOUTS[x] for x in ("tensor, pipeline", "tensor, FSDP2", "pipeline, FSDP2 once")]
    two = [LAYOUTS["pipeline"], {"processes": 2, "shard": True}, LAYOUTS["tensor"]]
    on_ranks(4, [partial(run, job, layout, 3) for layout in four])
    run(job, {}, 3, ALONE)
    on_ranks(2, [partial(run, job, layout, 7) for layout in two])
    require_same_run(root, reference)
    plans = json.loads((root / paths.TRAIN / "plans.json").read_bytes())["plans"]
    assert [plan["from_step"] for plan in plans] == [0, 3, 6, 9, 12, 19, 26]
    for plan, layout in zip(plans, [*four, {}, *two], strict=True):
        assert layout.items() <= plan.items()


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("optimizer", MODELS)
@pytest.mark.parametrize("processes", [2, 4])
def test_each_layout_follows_one_process_for_100_steps(processes, optimizer, new_job):
    layouts = [layout for layout in LAYOUTS.values() if layout["processes"] == processes]
    (reference, plain), *jobs = (new_job(optimizer) for _ in range(1 + len(layouts)))
    train(plain, ALONE)
    on_ranks(
        processes, [partial(run, job, x, None) for (_, job), x in zip(jobs, layouts, strict=True)]
    )
    for root, _ in jobs:
        require_same_run(root, reference)


@pytest.mark.slow
def test_adapters_on_a_stored_model_are_joined_from_their_parts(new_job):
    model = ModelConfig(arch="llama", layers=2, heads=4, width=32, context=16)
    base, job = new_job("adamw", model, steps=5)
    train(job, ALONE)
    adapted = model.model_copy(update={"init": str(base / paths.MODEL), "lora_rank": 4})
    (root, job), (reference, plain) = (new_job("adamw", adapted, 10, adam_lr=0.01) for _ in "ab")
    job, plain = (x.model_copy(update={"base": str(base / paths.MODEL)}) for x in (job, plain))
    train(plain, ALONE)
    on_ranks(
        2, [partial(run, job, LAYOUTS["tensor"], 5), partial(run, job, LAYOUTS["pipeline"], None)]
    )
    found, wanted = (load_file(x / paths.MODEL / "model.safetensors") for x in (root, reference))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert wanted["blocks.1.up.lora_out"].abs().max() > 1e-3


def extra_memory(folder, layout, rank):
    """Build and gather a model. Return its bytes, and the peak beyond the rank's own part."""
    model = ModelConfig(arch="llama", layers=32, heads=8, width=512, context=16)
    workload = workload_of(model, TrainConfig(batch_tokens=64, optimizer="adamw"), 300)
    process, seen, done = psutil.Process(), [], Event()

    def anonymous():
        return (memory := process.memory_info()).rss - memory.shared

    def watch():
        while not done.wait(0.002):
            seen.append(anonymous())

    Thread(target=watch).start()
    trainer = trial_trainer(workload, Plan(**layout), rank)
    own = anonymous()
    kept = (
        state.gather(trainer.state(), rank, folder),
        state.gathered_model(trainer.model, rank, folder),
    )
    done.set()
    assert bool(kept[0]) == rank.leads
    return 4 * workload.shape.parameters, max(seen) - own


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of shared memory")
def test_no_rank_holds_the_whole_model_to_build_or_save_it(tmp_path):
    for whole, extra in on_ranks(4, [partial(extra_memory, tmp_path, LAYOUTS["pipeline, FSDP2"])])[
        0
    ]:
        assert extra < whole / 4


def test_what_is_spilled_lies_in_a_nameless_file_and_takes_no_memory(tmp_path):
    live, process = {"weight": torch.ones(2**13, 2**11)}, psutil.Process()
    before = process.memory_info().rss
    copies = state.gather(live, ALONE, tmp_path)
    assert process.memory_info().rss - before < live["weight"].nbytes / 4
    assert torch.equal(copies["weight"], live["weight"]) and not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "victim", "number"),
    [
        ("pipeline", 1, signal.SIGKILL),
        pytest.param("tensor", 0, signal.SIGSTOP, marks=pytest.mark.long),
    ],
)
def test_a_rank_that_dies_or_hangs_is_restarted_under_torchrun(name, victim, number, new_job):
    (root, job), (reference, plain) = new_job("muon", steps=40), new_job("muon", steps=40)
    train(plain, ALONE)
    checkpoint = CheckpointConfig(every_seconds=0, hang_seconds=25, restarts=1)
    plan = Plan(micro_batch=2, **LAYOUTS[name])

    def strike():
        wait_until(lambda: list(Path(job.run_folder).glob(f"[0-9]*/{MANIFEST}")), "a checkpoint")
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process.environ().get("LOCAL_RANK") == str(victim):
                    process.send_signal(number)

    with ThreadPoolExecutor() as pool:
        struck = pool.submit(strike)
        launch(job.model_copy(update={"plan": plan, "checkpoint": checkpoint}))
        struck.result()
    assert json.loads((root / paths.TRAIN / "metrics.json").read_bytes())["resumed_from_step"] > 0
    require_same_run(root, reference)
