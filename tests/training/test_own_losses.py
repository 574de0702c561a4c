"""Distillation, a loss of the user's and a model's auxiliary loss, each against plain PyTorch."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks.launches import numbered_tokenizer
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.hardware.plan import Plan
from lmkiln.kernels import loss as kernels
from lmkiln.model.config import ModelConfig
from lmkiln.model.contract import check_contract
from lmkiln.model.custom import CustomModel
from lmkiln.model.scorer import Pass
from lmkiln.model.transformer import Transformer
from lmkiln.training.config import TrainConfig
from lmkiln.training.loop import train
from lmkiln.training.objectives.distillation import Distillation, own_loss, require_teachable
from lmkiln.training.step import Trainer
from tests.distributed.layouts import LAYOUTS, on_ranks
from tests.helpers import random_model, read_log, stored
from tests.plugins.test_models import AVERAGE, ENTRY, plugins
from tests.training.post_jobs import plugin
from tests.training.test_resume import CPU

SMOOTH = """
import torch.nn.functional as F

def loss(logits, targets, config):
    usual = F.cross_entropy(logits, targets, reduction="none", label_smoothing=0.1)
    return usual + config.custom["z"] * logits.logsumexp(1).square()
"""
OWN = plugin("loss.py:loss", SMOOTH, z=0.01)


def gradients(model, loss):
    return [loss.detach(), *torch.autograd.grad(loss, list(model.trained_weights().values()))]


@pytest.mark.parametrize(("arch", "packed"), [("modern", None), ("gpt2", True)])
def test_chunks_give_the_loss_and_gradient_of_all_the_logits(arch, packed, tmp_path, monkeypatch):
    for module in ("lmkiln.kernels.loss", "lmkiln.model.scorer"):
        monkeypatch.setattr(f"{module}.chunk_rows", lambda *_: 24)
    tokenizer, teacher, plain = (
        numbered_tokenizer(300),
        random_model("lfm2", width=48),
        random_model(arch),
    )
    student = Transformer(plain.shape.model_copy(update={"packed": packed}))
    student.load_state_dict(plain.state_dict())
    inputs, targets = torch.randint(299, (2, 3, 32))
    targets[:, 5:12] = kernels.IGNORE
    usual = own_loss(OWN["loss.py:loss"])
    criterion = Distillation(stored(teacher, tokenizer, tmp_path), 0.7, tokenizer, usual)

    scored = targets != kernels.IGNORE
    logits, soft = (x.logits(x(inputs))[scored] for x in (plain, teacher))
    wanted = 0.3 * usual(logits, targets[scored]).sum()
    wanted += 0.7 * F.cross_entropy(logits, soft.detach().softmax(1), reduction="sum")
    found = gradients(student, student.loss(inputs, targets, criterion=criterion))
    torch.testing.assert_close(found, gradients(plain, wanted), atol=2e-4, rtol=1e-3)


def test_separate_losses_take_any_factors():
    model, (inputs, targets), factors = (
        random_model("modern"),
        torch.randint(300, (2, 3, 32)),
        torch.randn(3, 32),
    )

    def weighted(model, passed: Pass, execution):
        return (factors * model.scorer(execution).target_losses(passed)).sum()

    wanted = F.cross_entropy(model.logits(model(inputs)).mT, targets, reduction="none") * factors
    found = gradients(model, model.loss(inputs, targets, criterion=weighted))
    torch.testing.assert_close(found, gradients(model, wanted.sum()), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "plans",
    [
        [{"micro_batch": 3}],
        pytest.param(
            [{"processes": 2, "shard": True}, LAYOUTS["tensor"], LAYOUTS["pipeline"]],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_every_plan_gives_the_same_run_and_validates_plainly(new_job, plans, tmp_path):
    def taught(**plan):
        root, job = new_job(6, train={"teacher": "t", "loss": "loss.py:loss"}, **plan)
        if not (folder := tmp_path / "teacher").exists():
            stored(random_model("llama"), load_tokenizer(Path(job.tokenizer)), folder)
        return root, job.model_copy(update={"teacher": str(folder), "plugins": OWN})

    (plain, usual), (one, job), *others = new_job(6), taught(), *(taught(**x) for x in plans)
    train(usual, CPU)
    train(job, CPU)
    first, wanted = read_log(plain)[0], read_log(one)
    assert (
        first["start_loss"] == wanted[0]["start_loss"] and first["loss"] < wanted[0]["loss"] - 0.1
    )
    works = [partial(train, job) for _, job in others]
    on_ranks(2, works) if "processes" in plans[0] else works[0](CPU)
    for root, _ in others:
        for key in ("loss", "grad_norm"):
            assert [x[key] for x in read_log(root)] == pytest.approx(
                [x[key] for x in wanted], rel=1e-3
            )


def test_a_loss_that_takes_its_own_mean_is_refused():
    source = "import torch\ndef loss(z, y): return torch.nn.functional.cross_entropy(z, y)"
    loss = own_loss(plugin("mean.py:loss", source)["mean.py:loss"])
    with pytest.raises(LmkilnError, match="one loss for each token"):
        loss(torch.randn(4, 9, requires_grad=True), torch.arange(4))


def test_a_teacher_must_have_the_students_tokens_and_context(tokenizer, pieces, tmp_path):
    teacher = stored(random_model("gpt2", 602), tokenizer.with_tokens(["<a>", "<b>"]), tmp_path)
    require_teachable("train.teacher", teacher, tokenizer, 32)
    for student, context, said in (
        (pieces, 32, "another tokenizer"),
        (tokenizer.with_tokens(["<b>"]), 32, "differs in 1 of the student's 601 tokens"),
        (tokenizer, 64, "a context of 32"),
    ):
        with pytest.raises(LmkilnError, match=said):
            require_teachable("train.teacher", teacher, student, context)


@pytest.mark.parametrize("kept", ["", "(1, 2)", "2"])
def test_a_models_auxiliary_loss_is_added_in_training_alone(kept):
    source = AVERAGE.replace(
        "return logits\n", f"return logits, (logits - 1).square().mean({kept})\n"
    )
    shape = ModelConfig(arch=ENTRY, width=16, context=8).shape(50, plugins=plugins(source))
    check_contract(model := CustomModel(shape))
    inputs, targets = torch.randint(50, (2, 4, 8))
    logits = model.logits(model(inputs)).detach()
    usual, extra = float(F.cross_entropy(logits.mT, targets)), float((logits - 1).square().mean())
    settings = TrainConfig(batch_tokens=32).resolved(shape)
    trainer = Trainer(model, settings, Plan(micro_batch=3), CPU)
    assert trainer.backward(inputs, targets)[0] == pytest.approx(usual + extra, rel=1e-5)
    assert float(trainer.target_losses(inputs, targets).mean()) == pytest.approx(usual, rel=1e-5)
