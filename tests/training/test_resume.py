import errno
import json
import math
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

from lmkiln.checkpoint import folder, storage
from lmkiln.checkpoint.folder import CheckpointConfig
from lmkiln.data.shards.format import write_shards
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError, Stopped
from lmkiln.hardware.isolation import run_isolated
from lmkiln.training.loop import train
from lmkiln.training.step import Trainer
from tests.helpers import attention_on, read_log

CPU = Rank(torch.device("cpu"))


def advance(job, steps, rank=CPU):
    """Train that many more steps and stop. Only the last rank is told to."""
    calls = count()
    with pytest.raises(Stopped):
        train(job, rank, lambda: next(calls) == steps and rank.index == rank.world_size - 1)


def outcome(root):
    log = [{k: v for k, v in row.items() if k != "tokens_per_second"} for row in read_log(root)]
    return log, (root / "artifacts/model/model.safetensors").read_bytes()


def output(root, name):
    return json.loads((root / "artifacts/train" / name).read_text())


def saved_steps(job):
    return [folder.step_of(path.name) for path in folder.checkpoints(Path(job.run_folder))]


@pytest.mark.parametrize(
    "keys",
    [
        {"micro_batch": 3},
        {"train": {"optimizer": "adamw"}},
        {"precision": "fp16"},
        {"arch": "speedrun3", "train": {"sampled_softmax": 64}},
    ],
    ids=str,
)
def test_stops_at_3_and_8_equal_12_steps_straight_bit_for_bit(keys, new_job, device):
    (straight, job), (stopped, other) = (new_job(12, on=device, **keys) for _ in range(2))
    train(job, rank := Rank(device))
    advance(other, 3, rank)
    advance(other, 5, rank)
    train(other, rank)
    assert outcome(stopped) == outcome(straight)
    assert output(stopped, "metrics.json")["resumed_from_step"] == 8
    assert [plan["from_step"] for plan in output(stopped, "plans.json")["plans"]] == [0, 3, 8]
    records = [folder.checkpoints(Path(j.run_folder))[0] / "record.json" for j in (job, other)]
    scales = [json.loads(path.read_text())["loss_scale"] for path in records]
    assert scales[0] == scales[1]
    assert (scales[0]["good_steps"] > 8) == (job.plan.precision == "fp16")


def test_a_run_moves_between_devices_process_counts_micro_batches_and_sharding(new_job, device):
    (straight, job), (moved, other) = new_job(16), new_job(16)
    train(job, CPU)

    def on(**plan):
        return other.model_copy(update={"plan": other.plan.but(**plan)})

    here = {"device": device.type, "attention": attention_on(device)}
    advance(on(**here), 4, Rank(device))
    for stage in (on(processes=3, shard=True, micro_batch=2), on(processes=2)):
        run_isolated(partial(advance, stage, 4), stage.plan, 300)
    train(on(micro_batch=3, **here), Rank(device))
    assert output(moved, "metrics.json")["resumed_from_step"] == 12
    for ours, wanted in zip(read_log(moved), read_log(straight), strict=True):
        assert ours["lr"] == wanted["lr"]
        assert ours["loss"] == pytest.approx(wanted["loss"], abs=1e-4)


def test_a_bf16_run_resumes_in_fp16_with_loss_scaling(new_job):
    root, job = new_job(6, precision="bf16")
    advance(job, 3)
    train(job.model_copy(update={"plan": job.plan.but(precision="fp16")}), CPU)
    assert [plan["precision"] for plan in output(root, "plans.json")["plans"]] == ["bf16", "fp16"]
    record = folder.checkpoints(Path(job.run_folder))[0] / "record.json"
    assert json.loads(record.read_text())["loss_scale"]["value"] > 1000


@pytest.mark.parametrize("victim", ["*.safetensors", "record.json", "manifest.json"])
def test_a_truncated_checkpoint_gives_way_to_the_one_before(victim, new_job):
    root, job = new_job(12)
    advance(job, 3)
    advance(job, 5)
    (path,) = folder.checkpoints(Path(job.run_folder))[0].glob(victim)
    path.write_bytes(path.read_bytes()[:-20])
    train(job, CPU)
    assert output(root, "metrics.json")["resumed_from_step"] == 3


def test_a_full_disk_is_told_and_keeps_what_was_saved(new_job, monkeypatch, capsys):
    _, job = new_job(12)
    advance(job, 3)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder, "write_versioned", full)
    advance(job, 2)
    assert "No space left on device" in capsys.readouterr().out
    assert saved_steps(job) == [3]
    assert not list(Path(job.run_folder).glob(".partial-*"))


def test_the_timer_saves_and_only_the_last_few_are_kept(new_job, monkeypatch):
    _, job = new_job(6)
    monkeypatch.setattr(storage.Saver, "busy", property(lambda saver: saver.wait()))
    train(job.model_copy(update={"checkpoint": CheckpointConfig(every_seconds=0, keep=2)}), CPU)
    assert saved_steps(job) == [6, 5]


def test_a_checkpoint_holds_no_pickle_and_a_missing_key_is_an_error(new_job):
    _, job = new_job(6)
    advance(job, 2)
    (saved,) = folder.checkpoints(Path(job.run_folder))
    assert {path.suffix for path in saved.iterdir()} == {".json", ".safetensors"}
    storage.load(saved, {"model.blocks.0.qkv.weight": torch.empty(96, 32)})
    with pytest.raises(LmkilnError, match=r"model\.blocks\.9\.qkv\.weight"):
        storage.load(saved, {"model.blocks.9.qkv.weight": torch.empty(96, 32)})


@pytest.mark.parametrize("bad", [math.nan, 40.0], ids=["not a number", "spike"])
def test_a_bad_batch_is_skipped_and_leaves_no_trace_in_the_weights(bad, new_job, monkeypatch):
    root, job = new_job(12, train={"spikes": "skip"})
    real, calls = Trainer.backward, count(1)

    def backward(trainer, *batch):
        result = real(trainer, *batch)
        if next(calls) != 7:
            return result
        trainer.gradients.scale(math.nan)
        return bad, 1.0

    monkeypatch.setattr(Trainer, "backward", backward)
    train(job, CPU)
    log = read_log(root)
    assert [row["step"] for row in log if "skipped" in row] == [7]
    assert log[-1]["val_loss"] < log[0]["loss"]
    assert output(root, "metrics.json")["skipped_steps"] == 1


@pytest.mark.parametrize("damage", [math.nan, 1e3], ids=["not a number", "spike"])
@pytest.mark.parametrize("spikes", ["skip", "recheck"])
def test_ruined_weights_stop_the_run_and_never_reach_a_checkpoint(
    damage, spikes, new_job, monkeypatch
):
    root, job = new_job(30, train={"spikes": spikes})
    real, calls = Trainer.update, count(1)

    def update(trainer, *arguments):
        real(trainer, *arguments)
        if next(calls) == 7:
            trainer.model.head.data.normal_().mul_(damage)

    monkeypatch.setattr(Trainer, "update", update)
    monkeypatch.setattr(storage.Saver, "busy", property(lambda saver: saver.wait()))
    with pytest.raises(LmkilnError, match=r"step (8|9|12).*train\.lr"):
        train(job.model_copy(update={"checkpoint": CheckpointConfig(every_seconds=0)}), CPU)
    assert saved_steps(job) == [6, 5, 4]
    assert not (root / "artifacts/model").exists()


def test_hard_batches_among_easy_ones_are_trained_on_and_change_nothing(new_job):
    def run(spikes):
        root, job = new_job(150, train={"spikes": spikes})
        windows = np.tile(np.arange(32), (2000, 1))  # logs, with some prose between
        windows[::8] = np.random.RandomState(0).randint(299, size=(250, 32))
        tokenizer = load_tokenizer(Path(job.tokenizer))
        write_shards([windows.ravel()], Path(job.train_shards), 300, tokenizer.hash)
        train(job, CPU)
        assert not output(root, "metrics.json")["skipped_steps"]
        return (root / "artifacts/model/model.safetensors").read_bytes()

    with pytest.raises(LmkilnError, match=r"diverged.*train\.spikes=recheck"):
        run("skip")
    assert run("recheck") == run("ignore")


def test_a_checkpoint_of_several_files_loads_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "FILE_BYTES", 40)
    tensors = {name: torch.arange(n) + 0.5 for name, n in {"a": 20, "b": 4, "c": 6, "d": 1}.items()}
    storage.save(storage.Snapshot(1, tensors, {}), tmp_path, keep=1)
    saved = folder.newest_sound(tmp_path)
    assert len(list(saved.glob("*.safetensors"))) == 3
    storage.load(saved, loaded := {name: torch.zeros_like(t) for name, t in tensors.items()})
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
