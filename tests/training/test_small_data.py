"""Runs of many epochs: their length, the weights that are kept, dropout, and the verdict."""

import math
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch

from lmkiln.data.corpus.demo import demo_documents
from lmkiln.data.shards.format import open_stream, write_shards
from lmkiln.evaluation.validation import score
from lmkiln.hardware.isolation import run_isolated
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.model.layers import dropout, sequence_keys
from lmkiln.model.shape import trained_tokens
from lmkiln.model.store import load_model
from lmkiln.pipeline.plans import training_job
from lmkiln.training.config import TrainConfig
from lmkiln.training.epochs import length_notes, subset_stride, validation_interval
from lmkiln.training.history import best_step, lost_patience, validation_curve
from lmkiln.training.loop import train
from lmkiln.training.verdict import verdict_for_run
from tests.helpers import read_log
from tests.training.test_resume import CPU, advance, outcome, output

MODEL = ModelConfig(arch="lfm2", layers=2, width=32, context=32)


@pytest.fixture(scope="module")
def on_speeches(tmp_path_factory, tokenizer, here):
    """Makes a job on that many tokens of real text, with 256 tokens a step."""
    ids = np.array(tokenizer.encode(" ".join(islice(demo_documents(), 8))))

    def make(data=2049, val=512, dropout=0.0, plan=(), **keys):
        root = tmp_path_factory.mktemp("job")
        (root / "artifacts/tokenizer").mkdir(parents=True)
        tokenizer.save(root / "artifacts/tokenizer")
        for split, part in (("train", ids[:data]), ("val", ids[-val:])):
            folder = root / "artifacts/shards" / split
            write_shards([part], folder, 600, tokenizer.hash, text_bytes=2 * len(part))
        model = MODEL.model_copy(update={"dropout": dropout})
        plain = {
            "max_epochs": "none",
            "shift_windows": False,
            "keep": "last",
        }  # so that it overfits
        settings = TrainConfig(batch_tokens=256, **plain | keys).resolved(model)
        plan = Plan(attention="flash", micro_batch=8).but(**dict(plan))
        return root, training_job(model, settings, plan, here, root)

    return make


def finish(made):
    train(made[1], CPU)
    return output(made[0], "metrics.json")


def stored_loss(root, tokenizer):
    model = load_model(root / "artifacts/model", tokenizer.hash, CPU.device)
    return score(model, open_stream(root / "artifacts/shards/val", tokenizer.hash))["val_loss"]


@pytest.mark.slow
def test_the_best_weights_are_kept_through_stops_and_a_change_of_ranks(on_speeches, tokenizer):
    (straight, _), (stopped, job), (last, _) = runs = [
        on_speeches(epochs=12, keep=keep) for keep in ("best", "best", "last")
    ]
    metrics, ruined = finish(runs[0]), finish(runs[2])
    curve = validation_curve(read_log(straight))
    assert 0 < metrics["kept_step"] == best_step(curve) < 60 and ruined["kept_step"] == 96
    assert metrics["val_loss"] == pytest.approx(stored_loss(straight, tokenizer), abs=1e-4)
    assert metrics["val_loss"] < ruined["val_loss"] - 0.3
    assert trained_tokens(straight / "artifacts/model", 0) == 256 * metrics["kept_step"]
    for found in (metrics, ruined):
        assert found["verdict"].startswith(f"overfitted from step {best_step(curve)}: ")
        assert "Set train.max_epochs=" in found["verdict"]
    assert not (straight / "artifacts/model/optimizer.safetensors").exists()
    assert (last / "artifacts/model/optimizer.safetensors").exists()

    advance(job, 90)
    sharded = job.model_copy(update={"plan": job.plan.but(processes=2, shard=True)})
    run_isolated(partial(train, sharded), sharded.plan, 300)
    assert outcome(stopped)[1] == outcome(straight)[1]


def test_patience_ends_a_run_at_the_same_step_when_it_is_resumed(on_speeches):
    (straight, _), (stopped, job) = runs = [
        on_speeches(epochs=40, keep="best", patience=2, val_every=6) for _ in range(2)
    ]
    metrics = finish(runs[0])
    steps = len(read_log(straight))
    assert steps == metrics["kept_step"] + 2 * 6 < 320 and metrics["tokens"] == 256 * steps
    advance(job, steps - 3)
    for _ in range(2):  # the second time, as after a kill between the last save and the outputs
        train(job, CPU)
        assert outcome(stopped) == outcome(straight)


def test_patience_outlasts_the_rise_that_an_extension_starts_with():
    curve = {100: 5.0, 110: 5.1, 120: 5.08, 130: 5.05}
    assert not lost_patience(curve, 2) and lost_patience(curve | {140: 5.06, 150: 5.05}, 2)


def test_max_epochs_shortens_the_schedule_too(on_speeches):
    runs = [
        on_speeches(tokens=10**6, max_epochs=2),
        on_speeches(epochs=2),
        on_speeches(tokens=4096),
    ]
    capped, *others = map(finish, runs)
    assert outcome(runs[0][0]) == outcome(runs[1][0]) == outcome(runs[2][0])
    assert capped["epochs"] == 2 and "train.max_epochs=4" in capped["verdict"]
    assert all("lmkiln extend 8.19K" in metrics["verdict"] for metrics in others)


@pytest.mark.parametrize(
    ("keys", "mix", "said"),
    [
        ({"max_epochs": 4}, {}, "train.max_epochs (4)"),
        ({"max_epochs": "none"}, {}, "31.2 epochs"),
        ({"max_epochs": 4}, {"a": (1, 1), "b": (1, 1)}, "data.mix.a.weight"),
        ({"epochs": 4}, {}, None),
    ],
)
def test_a_run_is_warned_of_before_it_starts(keys, mix, said):
    lengths = {"a": 32_001, "b": 10**6} if mix else {"": 32_001}
    notes = length_notes(TrainConfig(tokens=10**6, **keys).resolved(MODEL), lengths, MODEL, mix)
    assert [said in note for note in notes] == ([True] if said else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "start", "setting"),
    [
        ({}, "still improving", "train.tokens"),
        ({"lr": 30.0}, "diverged", "train.lr=auto"),
        ({"adam_lr": 1e-6}, "no better than token frequencies", "train.adam_lr=auto"),
        ({"tokens": 512}, "no better than token frequencies", "train.tokens"),
    ],
)
def test_the_verdict_names_what_happened_and_one_setting(keys, start, setting, on_speeches, capsys):
    keys = {"tokens": 60 * 256, "spikes": "recheck"} | keys
    said = finish(on_speeches(data=20_000, **keys))["verdict"]
    assert said.startswith(start) and setting in said and said.count("train.") == 1
    assert f"Verdict: {verdict_for_run(said, None)}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_is_watched_on_a_subset_and_ends_on_all_the_text(on_speeches, tokenizer, capsys):
    root, _ = made = on_speeches(data=20_000, val=8200, tokens=200 * 256)
    metrics, log = finish(made), read_log(root)
    curve = validation_curve(log)
    assert list(curve) == list(range(0, 201, 10)) and curve[0] == pytest.approx(
        math.log(600), abs=0.02
    )
    assert metrics["val_loss"] == log[-1]["val_loss"] != curve[200]
    assert metrics["val_loss"] == pytest.approx(stored_loss(root, tokenizer), abs=1e-4)
    assert curve[200] == pytest.approx(metrics["val_loss"], abs=0.15)
    assert f"  val {curve[200]:.3f}  " in capsys.readouterr().out
    rows = (root / "artifacts/train/loss.csv").read_text().splitlines()
    assert rows[0] == "step,loss,val_loss" and rows[100].endswith(f",{curve[100]:.5f}")


@pytest.mark.parametrize(
    ("steps", "batch", "val"), [(488, 2048, 100_000), (4768, 2**19, 10**7), (19_000, 2**19, 10**7)]
)
def test_twenty_validations_take_under_three_percent_of_the_arithmetic(steps, batch, val):
    subset = val / subset_stride(steps * batch, val)
    validations = math.ceil(steps / validation_interval(steps, batch, subset))
    assert validations == 20 and 21 * subset / 3 < 0.03 * steps * batch


def test_dropouts_masks_are_fair_and_differ_by_seed_step_and_sequence():
    ones = torch.ones(4, 64, 64)
    masks = torch.cat(
        [dropout(ones, 0.25, sequence_keys(*at, range(4))) for at in ((0, 0), (0, 1), (2**40, 0))]
    ).flatten(1)
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (masks.mean(1) - 1).abs().max() < 0.04
    assert (masks.corrcoef() - torch.eye(12)).abs().max() < 0.06
    assert (
        abs(torch.stack((masks[:, 1:].flatten(), masks[:, :-1].flatten())).corrcoef()[0, 1]) < 0.02
    )
    assert sequence_keys(7, 3, range(1, 3)).tolist() == [
        3957524213,
        3934803007,
    ]  # part of every result


@pytest.mark.slow
def test_dropout_is_the_same_on_any_plan(on_speeches):
    plans = (
        {},
        {"micro_batch": 3, "recompute": True},
        {"processes": 3, "shard": True, "micro_batch": 2},
    )
    runs = [on_speeches(dropout=0.2, epochs=1.5, shift_windows=True, plan=plan) for plan in plans]
    plain = on_speeches(epochs=1.5, shift_windows=True)
    for made in (*runs[:2], plain):
        finish(made)
    run_isolated(partial(train, runs[2][1]), runs[2][1].plan, 300)
    first, *others, without = (
        [row["loss"] for row in read_log(root)] for root, _ in (*runs, plain)
    )
    assert all(losses == pytest.approx(first, abs=1e-4) for losses in others)
    assert without != pytest.approx(first, abs=1e-2)
    assert "dropout" not in (runs[0][0] / "artifacts/model/config.json").read_text()
