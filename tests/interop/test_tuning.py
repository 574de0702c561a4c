"""Tuning the models that run on transformers' code, and taking the result back to it."""

import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from lmkiln.cli.main import main
from lmkiln.data.chat.stored import read_split
from lmkiln.data.config import TokenizerConfig
from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.hardware.plan import Plan
from lmkiln.interop.loading import open_model, store_base, store_teacher
from lmkiln.training.loop import train
from lmkiln.training.objectives.distillation import USUAL, Distillation
from lmkiln.training.post_config import ChatConfig, DpoConfig, GrpoConfig
from lmkiln.tuning.verify import reference_results, verify
from lmkiln.tuning.workload import Workload
from tests.distributed.layouts import on_ranks
from tests.helpers import conversations, random_model, read_log
from tests.interop.published import edit, publish
from tests.training.post_jobs import job_on, metrics_of, outcome, pairs, prompts
from tests.training.test_resume import CPU, advance

IDS = torch.arange(570, 600)[None]
CHATS = [{"messages": x} for x in conversations(60)]


@pytest.fixture
def new_job(tmp_path, pieces):
    def make(name, family, kind=ChatConfig, records=CHATS, plan=None, *, chats=True, **keys):
        if not (base := tmp_path / "base").exists():
            limit = {"max_position_embeddings": 96}
            publish(tmp_path / "theirs", pieces, family, chats=chats, **limit)
            store_base(
                {"init": "theirs", "context": 96}, TokenizerConfig(source="init"), tmp_path, base
            )
        keys = {"lr": 0.003, "held_out": 8} | keys
        keys |= {"batch_tokens": 384, "epochs": 2} if kind is ChatConfig else {}
        return job_on(tmp_path / name, base, kind, records, plan, published=True, **keys)

    return make


@torch.no_grad()
def loss_in(peer, tokenizer, records):
    """Of the replies, with each conversation alone."""
    losses = []
    for whole in (ChatTemplate(tokenizer).tokenize(x["messages"]) for x in records):
        ids = torch.tensor(whole.ids[:97])
        own = F.cross_entropy(peer(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        losses += [own[reply.start - 1 : reply.stop - 1] for reply in whole.replies]
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize(
    ("family", "rank", "chats"),
    [
        ("gemma3", 0, False),
        ("gemma2", 4, True),
        ("phi", 4, False),
        ("granite", 4, False),
        ("mixtral", 0, True),
        ("mamba", 0, True),
        ("gpt2 with relu", 4, True),
        ("mistral", 4, True),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tuned_model_has_its_loss_in_transformers(new_job, tmp_path, family, rank, chats):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    train(new_job("a", family, chats=chats, lora_rank=rank), CPU)
    log, tuned = read_log(tmp_path / "a"), str(tmp_path / "a/artifacts/train/model")
    assert log[-1]["loss"] < log[0]["loss"] - 0.1
    model, tokenizer = open_model(tuned)
    wanted = model.logits(model(IDS))
    assert main(["export", tuned, "--format", "hf", "--out", str(tmp_path / "hf")]) == 0
    peer, held_out = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "hf"),
        read_split(tmp_path / "a/records", "val"),
    )
    assert loss_in(peer, tokenizer, held_out) == pytest.approx(
        metrics_of(tmp_path / "a")["val_loss"], abs=2e-4
    )
    if rank:
        assert main(["export", tuned, "--format", "peft", "--out", str(tmp_path / "peft")]) == 0
        again, _ = open_model(str(tmp_path / "peft"))
        torch.testing.assert_close(again.logits(again(IDS)), wanted, atol=1e-4, rtol=0)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path / "peft")  # its base lies within
            peer = AutoPeftModelForCausalLM.from_pretrained(".")
        torch.testing.assert_close(peer(IDS).logits, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "records", "keys"),
    [
        (ChatConfig, CHATS, {"plan": {"recompute": True}}),
        (DpoConfig, pairs(60), {"lora_rank": 4}),
        (
            GrpoConfig,
            prompts(20),
            {"lora_rank": 4, "steps": 4, "max_tokens": 5, "plan": {"precision": "bf16"}},
        ),
    ],
)
def test_each_objective_trains_it_and_resumes_bit_for_bit(new_job, tmp_path, kind, records, keys):
    job, other = (new_job(name, "gemma3", kind, records, **keys) for name in "ab")
    train(job, CPU)
    advance(other, 2)
    train(other, CPU)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
    assert any(row["grad_norm"] > 0 for row in read_log(tmp_path / "a"))


@pytest.mark.slow
def test_two_processes_give_the_losses_of_one(new_job, tmp_path):
    plans = {"whole": ({}, 0), "sharded": ({"shard": True}, 0), "adapters": ({"shard": True}, 4)}
    for name, (_, rank) in plans.items():
        train(new_job(f"{name} alone", "gemma3", lora_rank=rank), CPU)
    jobs = (
        new_job(name, "gemma3", plan={"processes": 2, "micro_batch": 1} | plan, lora_rank=rank)
        for name, (plan, rank) in plans.items()
    )
    on_ranks(2, [partial(train, job) for job in jobs])
    for name in plans:
        found, wanted = (tmp_path / x for x in (name, f"{name} alone"))
        losses = ([row["loss"] for row in read_log(x)] for x in (found, wanted))
        assert next(losses) == pytest.approx(next(losses), abs=1e-3)
        models = [open_model(str(x / "artifacts/train/model"))[0] for x in (found, wanted)]
        torch.testing.assert_close(*(x.logits(x(IDS)) for x in models), atol=0.02, rtol=0)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3"])
def test_the_check_of_a_plan_passes_adapters_in_bf16(family, pieces, tmp_path):
    publish(tmp_path, pieces, family)
    shape = open_model(str(tmp_path))[0].shape.model_copy(update={"context": 64, "lora_rank": 4})
    workload = Workload(shape=shape, optimizer="adamw", batch_tokens=256, steps=9)
    plan = Plan(precision="bf16", attention="flash" if shape.is_built_in else "own")
    assert 0 < verify(workload, plan, CPU, reference_results(workload)) < 0.04


def test_it_teaches_as_a_built_in_model_with_its_logits_does(pieces, tmp_path):
    publish(tmp_path / "llama", pieces)
    granite = shutil.copytree(tmp_path / "llama", tmp_path / "granite")
    edit(granite / "config.json", model_type="granite", attention_multiplier=16**-0.5)
    student, losses = random_model("llama", 602), []
    student.shape = student.shape.model_copy(update={"packed": True})
    (packed := IDS.clone())[0, [0, 12]] = ~IDS[0, [0, 12]]
    for name in ("llama", "granite"):
        store_teacher("chat.teacher", name, tmp_path, folder := tmp_path / f"{name} stored")
        criterion = Distillation(folder, 1.0, load_tokenizer(folder), USUAL)
        losses.append(student.loss(packed, IDS, criterion=criterion).item())
    assert criterion.teacher.shape.pretrained
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
