"""Replayed steps give the plain ones' curve: as CUDA graphs on a GPU, or else from a tape."""

import copy
import random
from functools import partial

import pytest
import torch

from lmkiln.data.shards.format import TokenStream
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.plan import Plan
from lmkiln.kernels.loss import IGNORE
from lmkiln.model.config import ModelConfig
from lmkiln.model.layers import sequence_keys
from lmkiln.model.store import build_model
from lmkiln.model.transformer import Transformer
from lmkiln.plugins.plugin import Plugin
from lmkiln.training import step as step_module
from lmkiln.training.config import TrainConfig
from lmkiln.training.optimizer import Optimizer
from lmkiln.training.step import Trainer
from lmkiln.tuning.verify import reference_results, verify
from lmkiln.tuning.workload import Workload
from tests.helpers import attention_on, random_model
from tests.training.tape import TapeRecorder

STEPS = 30


@pytest.fixture(autouse=True)
def _taped(device, monkeypatch):
    if device.type == "mps":
        pytest.skip("Apple's GPUs have no graphs")
    if device.type == "cpu":
        monkeypatch.setattr(step_module, "CudaRecorder", TapeRecorder)
        monkeypatch.setattr("lmkiln.kernels.loss.chunk_rows", lambda *_: 32)  # so they vary


def trainer_of(model, device, graphs, optimizer="muon", plugin=None, **plan):
    keys = {"optimizer": optimizer, "sampled_softmax": plan.pop("sampled_softmax", "none")}
    train = TrainConfig(tokens=STEPS * 160, batch_tokens=160, warmup=0.2, **keys)
    plan = Plan(device=device.type, micro_batch=3, attention=attention_on(device), **plan)
    plan, settings = plan.but(graphs=graphs), train.resolved(model.shape)
    trainer = Trainer(copy.deepcopy(model), settings, plan, Rank(device), optimizer_plugin=plugin)
    if not graphs:  # the same padding, and so the same rounding
        trainer.plan = plan.but(compile=True)
        trainer.execution = step_module.execution_of(plan.but(graphs=True), 32, device)
    return trainer


def curve(trainer, steps=STEPS):
    """Everything that a run changes between steps changes here."""
    model, device, found = trainer.model, trainer.rank.device, []
    generator = torch.Generator().manual_seed(0)
    held_out = TokenStream([torch.randint(300, (150,), generator=generator).numpy()])
    for step in range(steps):
        inputs, targets = torch.randint(300, (2, 5, 32), generator=generator)
        scored = keys = None
        if model.shape.packed:
            inputs[:, 1 + step % 20].bitwise_not_()
            targets[:, : step % 25] = IGNORE
            scored = int((targets != IGNORE).sum())
        if model.shape.dropout:
            keys = sequence_keys(0, step, range(5)).to(device)
        model.set_step(step + 1, steps)
        if trainer.loss_scale.enabled and step == 12:
            trainer.loss_scale.value = 2.0**22  # it overflows, and the step is repeated
        trainer.draw_candidates(step, targets.to(device), whole=step >= 20)
        loss, norm = trainer.backward(inputs.to(device), targets.to(device), keys, scored)
        trainer.update(norm, trainer.settings.lr_factor(step))
        found += [loss, norm, *([trainer.validate(held_out)] if step % 4 == 0 else [])]
    return found


def assert_same_curve(make, steps=STEPS):
    plain, replayed = make(graphs=False), make(graphs=True)
    wanted = curve(plain, steps)
    exact = plain.rank.device.type == "cpu"
    assert curve(replayed, steps) == (wanted if exact else pytest.approx(wanted, rel=2e-2))
    return replayed


def chat_model(**changes):
    shape = random_model("lfm2").shape.model_copy(update={"packed": True} | changes)
    for weight in (model := Transformer(shape)).parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.1)
    return model


CASES = {
    arch: (partial(random_model, arch, layers=3), {}) for arch in ("gpt2", "speedrun2", "speedrun3")
} | {
    "adamw": (partial(random_model, "llama"), {"optimizer": "adamw"}),
    "dropout": (partial(random_model, "lfm2", dropout=0.2), {}),
    "bf16": (partial(random_model, "lfm2"), {"precision": "bf16"}),
    "fp16": (partial(random_model, "modern", layers=1), {"precision": "fp16"}),
    "recomputing": (partial(random_model, "lfm2"), {"recompute": True}),
    "sampled": (partial(random_model, "modern"), {"sampled_softmax": 64}),
    "chat": (chat_model, {}),
    "adapters": (partial(chat_model, lora_rank=4), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_thirty_replayed_steps_give_the_plain_curve(case, device):
    (model_of, plan), before = CASES[case], TapeRecorder.replays
    replayed = assert_same_curve(partial(trainer_of, model_of(), device, **plan))
    assert replayed.plan.graphs and replayed.graphs.refusal is None
    assert device.type == "cuda" or TapeRecorder.replays - before > 2.5 * STEPS


def test_a_frozen_python_value_is_caught(device, monkeypatch):
    def step(self, lr_factor, run):
        run(lambda: (self._lr_factor.fill_(lr_factor), self._move())[1])

    monkeypatch.setattr(Optimizer, "step", step)
    with pytest.raises(AssertionError):
        assert_same_curve(partial(trainer_of, random_model("gpt2"), device, optimizer="adamw"))


def test_running_out_of_memory_in_a_capture_lowers_the_micro_batch(device, monkeypatch):
    model, calls = random_model("lfm2"), []
    tight = trainer_of(model, device, graphs=True)
    real = tight.model.loss

    def loss(inputs, *others):
        calls.append(len(inputs))
        if calls == [3, 3]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(inputs, *others)

    monkeypatch.setattr(tight.model, "loss", loss)
    wanted = curve(trainer_of(model, device, graphs=False), 5)
    assert curve(tight, 5) == pytest.approx(wanted, rel=1e-3)
    assert (tight.plan.micro_batch, tight.plan.graphs) == (2, True)


USERS_CODE = """
import random
import torch
from torch import nn

CALLS = 0

class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.table, self.head = nn.Embedding(300, 16), nn.Linear(16, 300)
        self.register_buffer("ramp", torch.ones(()))
        self.gain, self.seen = 1.0, {{"calls": 0}}

    def set_step(self, step, steps):
        {each_step}

    def forward(self, tokens):
        global CALLS
        x = self.table(tokens) * self.ramp
        {each_call}
        return self.head(x * self.gain)

class Moving(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data = weight.data - group["lr"] * weight.grad

def moving(model, config):
    return Moving(model.parameters(), 0.1)

def plain(model, config):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
"""


@pytest.mark.parametrize(
    ("each_step", "each_call", "optimizer", "refusal"),
    [
        ("self.ramp.fill_(step / steps)", "", "muon", None),
        ("self.gain = 1 + step // 10", "", "muon", None),  # captured anew each time
        ("pass", "", "plain", None),
        ("self.gain = step / steps", "", "muon", "Python values"),
        ("pass", "self.seen['calls'] += 1; x = x * (self.seen['calls'] < 20)", "muon", "Python"),
        ("pass", "CALLS += 1", "muon", "Python values"),
        ("pass", "x = x / x.abs().max().item()", "muon", "capture failed"),
        ("pass", "", "moving", "addresses"),
    ],
)
def test_a_users_code_is_replayed_only_where_nothing_would_be_frozen(
    each_step, each_call, optimizer, refusal, device, capsys
):
    model, plugin = users_code(each_step, each_call, optimizer)
    name = plugin.entry if plugin else optimizer
    replayed = assert_same_curve(partial(trainer_of, model, device, optimizer=name, plugin=plugin))
    assert replayed.plan.graphs == (refusal is None)
    said = capsys.readouterr().out
    assert said.count("without CUDA graphs") == bool(refusal) and (refusal or "") in said


def test_a_users_model_with_dropout_passes_the_check_of_replayed_steps(device):
    model, _ = users_code("pass", "x = nn.functional.dropout(x, 0.5, self.training)", "muon")
    workload = Workload(shape=model.shape, optimizer="muon", batch_tokens=64, steps=9)
    plan = Plan(device=device.type, micro_batch=2, attention="own", graphs=True)
    assert verify(workload, plan, Rank(device), reference_results(workload)) < 1e-3


def test_a_model_that_draws_on_the_host_is_not_replayed(device):
    random.seed(0)
    model, _ = users_code("pass", "x = x * random.random()", "muon")
    curve(trainer := trainer_of(model, device, graphs=True), 2)
    assert "random numbers on the host" in trainer.graphs.refusal


def users_code(each_step, each_call, optimizer):
    files = {"mine.py": USERS_CODE.format(each_step=each_step, each_call=each_call).encode()}
    plugins = {"mine.py:Model": Plugin(entry="mine.py:Model", files=files)}
    shape = ModelConfig(arch="mine.py:Model", context=32).shape(300, plugins=plugins)
    own = None if optimizer == "muon" else Plugin(entry=f"mine.py:{optimizer}", files=files)
    return build_model(shape), own
