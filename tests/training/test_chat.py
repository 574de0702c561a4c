"""Tuning on packed conversations, against each conversation alone."""

import json
from functools import partial

import numpy as np
import pytest
import torch

from lmkiln.data.shards.packed import PackedRows, RowOrder, fill_rows, write_rows
from lmkiln.data.tokenizer.template import ChatTemplate, Tokenized
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.isolation import run_isolated
from lmkiln.hardware.plan import Plan
from lmkiln.model.adapters import look_alikes
from lmkiln.model.config import ModelConfig, model_keys
from lmkiln.model.store import load_model, mapped_weights
from lmkiln.model.transformer import Transformer
from lmkiln.pipeline.plans import training_job
from lmkiln.training.job import PostJob
from lmkiln.training.loop import train
from lmkiln.training.post_config import ChatConfig
from lmkiln.training.step import Trainer
from tests.helpers import (
    ARCHS,
    assistant,
    attention_on,
    conversations,
    plain_log_probabilities,
    random_model,
    read_log,
    stored,
    user,
    with_template,
)
from tests.training.post_jobs import job_on
from tests.training.test_resume import CPU, advance, outcome

CONTEXT = 96


def alone(model, talks):
    """The losses of the replies' tokens, from one plain pass for each conversation."""
    return torch.cat(
        [
            -plain_log_probabilities(model, x.ids)[r.start - 1 : r.stop - 1]
            for x in talks
            for r in x.replies
        ]
    )


@pytest.mark.parametrize("arch", ARCHS)
def test_a_step_is_the_mean_over_its_replies_tokens_each_as_if_alone(
    arch, tokenizer, tmp_path, device
):
    model, chatml = with_template(random_model(arch, 600, context=CONTEXT), tokenizer)
    talks = list(map(ChatTemplate(chatml).tokenize, conversations(12)))
    packing = write_rows(talks, tmp_path / "rows", CONTEXT, packed=True)
    wanted = alone(model, talks)
    assert (packing.cut, packing.scored) == (0, len(wanted)) and packing.rows < 8

    (packed := Transformer(model.shape.model_copy(update={"packed": True}))).load_state_dict(
        model.state_dict()
    )
    order = RowOrder(PackedRows(tmp_path / "rows", CONTEXT), packing.rows, seed=0)
    batch = torch.from_numpy(order.read(0, range(packing.rows))).to(device)
    settings, norms = ChatConfig().settings(model.shape, packing.rows, published=False), []
    for micro_batch in (1, 3):
        plan = Plan(device=device.type, micro_batch=micro_batch, attention=attention_on(device))
        trainer = Trainer(packed, settings, plan, Rank(device))
        loss, norm = trainer.backward(batch[:, 0], batch[:, 1], scored=order.scored(0))
        assert loss == pytest.approx(float(wanted.mean()), abs=1e-4)
        norms.append(norm)
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


@pytest.mark.parametrize("arch", ["gpt2", "speedrun2", "speedrun3"])
def test_rows_for_new_tokens_change_no_old_logit(arch, tokenizer):
    old, ids = random_model(arch, 600), torch.randint(600, (1, 20))
    new, _ = with_template(old, tokenizer)
    torch.testing.assert_close(new.logits(new(ids))[..., :600], old.logits(old(ids)))


def test_what_the_context_cuts_is_counted(tmp_path):
    ids = list(range(1, 21))
    talks = [Tokenized(ids, [reply]) for reply in (range(3, 9), range(6, 12), range(9, 20))]
    packing = write_rows(talks, tmp_path / "rows", 8, packed=True)
    assert (packing.cut, packing.dropped, packing.rows, packing.scored) == (2, 1, 2, 9)
    rows = PackedRows(tmp_path / "rows", 8).read([0, 1]).tolist()
    assert [[~1, *range(2, 9)], [-1] * 5 + [7, 8, 9]] in rows


@pytest.mark.parametrize(("span", "fill"), [((10, 300), 0.99), ((90, 125), 0.93)])
def test_rows_are_nearly_full_and_hold_every_item_once(span, fill):
    lengths = np.random.default_rng(0).integers(*span, 2000).tolist()
    rows = fill_rows(lengths, 512)
    assert sorted(n for row in rows for n in row) == list(range(2000))
    assert (
        max(sum(lengths[n] for n in row) for row in rows) <= 512 < sum(lengths) / len(rows) / fill
    )


@pytest.fixture
def new_job(tmp_path_factory, tokenizer, here):
    model, chatml = with_template(random_model("lfm2", 600, width=32, context=CONTEXT), tokenizer)
    talks = list(map(ChatTemplate(chatml).tokenize, conversations(80)))

    def make(lora_rank=0, **plan):
        root = tmp_path_factory.mktemp("job")
        for name in ("base", "tokenizer"):
            stored(model, chatml, root / "artifacts" / name)
        write_rows(talks[:10], root / "artifacts/shards/val", CONTEXT, packed=True)
        rows = write_rows(talks[10:], root / "artifacts/shards/train", CONTEXT, packed=True).rows
        config = ChatConfig(batch_tokens=5 * CONTEXT, lora_rank=lora_rank, lr=0.01)
        keys = ModelConfig(**model_keys(model.shape), init="base", lora_rank=lora_rank)
        settings = config.settings(model.shape, rows, published=False)
        job = training_job(keys, settings, Plan(**{"micro_batch": 5} | plan), here, root)
        return root, job.model_copy(update={"post": PostJob(previous=job.base, new_tokens=True)})

    return make, model, chatml, talks[:10]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_it_learns_reports_both_losses_and_resumes_bit_for_bit(new_job, lora_rank):
    make, before, chatml, held_out = new_job
    (straight, job), (stopped, other) = make(lora_rank), make(lora_rank)
    train(job, CPU)
    advance(other, 4)
    train(other, CPU)
    assert outcome(stopped) == outcome(straight)
    metrics = json.loads((stopped / "artifacts/train/metrics.json").read_text())
    after = load_model(stopped / "artifacts/model", chatml.hash, CPU.device)
    losses = [float(alone(model, held_out).mean()) for model in (before, after)]
    assert [metrics["val_loss_before"], metrics["val_loss"]] == pytest.approx(losses, abs=1e-4)
    assert losses[1] < losses[0] - 1 and metrics["verdict"].startswith("improved")
    assert not after.shape.packed and not after.head[601].equal(after.head[599])


@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_processes_give_the_losses_of_one(new_job, shard):
    (one, job), (two, other) = new_job[0](), new_job[0](processes=2, micro_batch=2, shard=shard)
    train(job, CPU)
    run_isolated(partial(train, other), other.plan, 300)
    for key in ("loss", "val_loss"):
        found, wanted = ([row[key] for row in read_log(root) if key in row] for root in (two, one))
        assert found == pytest.approx(wanted, abs=1e-3) and found


@pytest.mark.parametrize("lead", [0, 6])
def test_an_end_of_turn_is_taught_anew_only_if_the_model_takes_it_for_an_unused_token(
    lead, tokenizer, tmp_path
):
    """A tuned model's row may still resemble the unused ones. `lead` is its logit's over theirs."""
    model, chatml = with_template(random_model("llama", 600, context=CONTEXT), tokenizer)
    ids = ChatTemplate(chatml).tokenize([user("Hi"), assistant("Hello!")]).ids[:-2]
    hidden = model(torch.tensor([ids]))[0, -1].detach()
    model.head.data[[1, 2, 600, 601]] = 2 * torch.randn(64)
    model.head.data[601] += lead * hidden / hidden.square().sum()
    records = [{"messages": x} for x in conversations(20)]
    start = stored(model, chatml, tmp_path / "start")
    job = job_on(tmp_path / "a", start, ChatConfig, records, published=True, lora_rank=2)
    head = mapped_weights(tmp_path / "a/inputs")["head"]
    assert look_alikes(model.shape, {"head": model.head.data[:602]}, 601) == [1, 2, 600]
    assert bool(job.shape(chatml).tuned_tables) == head[601].equal(head[599]) == (not lead)
