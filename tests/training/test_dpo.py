"""DPO against its definition, on each reply alone."""

import json
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from lmkiln.data.chat.stored import read_split
from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.interop.loading import open_model
from lmkiln.training.loop import train
from lmkiln.training.objectives.dpo import DpoObjective
from lmkiln.training.post_config import DpoConfig
from tests.distributed.layouts import LAYOUTS, on_ranks
from tests.helpers import plain_log_probabilities, random_model, read_log, stored, with_template
from tests.training.post_jobs import job_on, metrics_of, outcome, pairs
from tests.training.test_resume import CPU, advance


@pytest.fixture
def new_job(tmp_path, tokenizer):
    def make(name, arch="lfm2", plan=None, records=None, **keys):
        if not (start := tmp_path / "start").exists():
            stored(*with_template(random_model(arch, 600, width=32, context=96), tokenizer), start)
        keys = {"lr": 0.002, "held_out": 9, "beta": 0.2} | keys
        return job_on(tmp_path / name, start, DpoConfig, records or pairs(80), plan, **keys)

    return make


def log_probabilities(folder, records):
    """Of each pair's last replies, as [pairs, 2]."""
    (model, tokenizer), found = open_model(str(folder)), []
    for record in records:
        for key in ("chosen", "rejected"):
            whole = ChatTemplate(tokenizer).tokenize(record["prompt"] + record[key])
            (reply,) = whole.replies
            found.append(
                plain_log_probabilities(model, whole.ids[: reply.stop])[reply.start - 1 :].sum()
            )
    return torch.stack(found).view(-1, 2)


@pytest.mark.parametrize(("arch", "lora_rank"), [("lfm2", 0), ("gpt2", 4), ("speedrun3", 0)])
def test_it_learns_reports_the_papers_figures_and_resumes_bit_for_bit(
    new_job, tmp_path, monkeypatch, arch, lora_rank
):
    job, other = (new_job(name, arch, lora_rank=lora_rank) for name in "ab")
    train(job, CPU)
    advance(other, 4)
    scored, losses = [], DpoObjective._losses
    monkeypatch.setattr(
        DpoObjective, "_losses", lambda *x, **keys: scored.append(x[2]) or losses(*x, **keys)
    )
    train(other, CPU)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b") and set(scored) == {"val"}

    held_out, metrics = list(read_split(tmp_path / "a/records", "val")), metrics_of(tmp_path / "a")
    ratios = log_probabilities(job.model_out, held_out) - log_probabilities(
        tmp_path / "start", held_out
    )
    margins = 0.2 * (ratios[:, 0] - ratios[:, 1])
    wanted = [-F.logsigmoid(margins).mean(), margins.mean(), (margins > 0).float().mean()]
    assert [metrics[x] for x in ("val_loss", "margin", "accuracy")] == pytest.approx(
        [*map(float, wanted)], abs=1e-4
    )
    assert read_log(tmp_path / "a")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert metrics["val_loss"] < 0.6 and metrics["verdict"].startswith("improved")


@pytest.mark.parametrize(
    "plans",
    [
        [{"micro_batch": 1}, {"micro_batch": 3, "recompute": True}],
        pytest.param(
            [
                {"processes": 2},
                {"processes": 2, "shard": True},
                LAYOUTS["tensor"],
                LAYOUTS["pipeline"],
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_every_plan_gives_the_same_losses(new_job, tmp_path, plans, lora_rank):
    keys = {
        "lora_rank": lora_rank,
        "held_out": 1,
        "pairs": 7,
    }  # so one rank has nothing to validate
    train(new_job("one", **keys), CPU)
    works = [partial(train, new_job(str(n), plan=plan, **keys)) for n, plan in enumerate(plans)]
    on_ranks(2, works) if "processes" in plans[0] else [work(CPU) for work in works]
    for name in map(str, range(len(plans))):
        for key in ("loss", "grad_norm", "val_loss", "tokens"):
            found, wanted = (
                [x[key] for x in read_log(tmp_path / n) if key in x] for n in (name, "one")
            )
            assert found == pytest.approx(wanted, rel=1e-3, abs=1e-4) and found, (name, key)


def test_a_pair_that_the_context_makes_alike_is_left_out(new_job, tmp_path, capsys):
    long = "We must go on. " * 40
    records = [
        *pairs(20),
        {"prompt": long, "chosen": "a", "rejected": "b"},
        {"prompt": "Go", "chosen": long + "a", "rejected": long + "b"},
        {"prompt": "Go on", "chosen": long, "rejected": "b"},
    ]
    counts = new_job("a", records=records, held_out=2).post.counts
    assert (counts["cut"], counts["dropped"], counts["pairs"] + counts["val_pairs"]) == (3, 2, 21)
    assert "3 of 23 pairs are cut" in capsys.readouterr().out


def test_a_base_model_continues_plain_text_and_gets_no_template(tmp_path, tokenizer):
    start = stored(random_model("llama", 600), tokenizer, tmp_path / "start")
    records = [{"prompt": f"Go {n}:", "chosen": " the", "rejected": " of"} for n in range(20)]
    job = job_on(tmp_path / "a", start, DpoConfig, records, held_out=1)
    objective = DpoObjective(job, job.post.dpo, own := load_tokenizer(tmp_path / "a/inputs"))
    inputs, targets = objective.splits["val"].pairs(0).T.tolist()
    (record,) = map(json.loads, (tmp_path / "a/records/val.jsonl").read_text().splitlines())
    assert own.decode([~inputs[0], *inputs[1:]]) == record["prompt"][0]["content"] + " the"
    assert [x for x in targets if x >= 0] == [*own.encode(" the"), own.end_of_text]
    assert not own.special.chat_template
