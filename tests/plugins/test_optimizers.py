"""A user's own optimizer: its schedule, its refusals, and its state through JSON."""

import json

import pytest
import torch

from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.model.store import build_model
from lmkiln.plugins.plugin import Plugin
from lmkiln.training.config import TrainConfig
from lmkiln.training.state import model_state
from lmkiln.training.step import Trainer
from tests.training.curves import CPU

CONFIG = ModelConfig(arch="llama", layers=1, width=32, context=16)
IDS = torch.randint(50, (4, 17), generator=torch.Generator().manual_seed(0))
SOURCE = """
import torch
from torch.optim import *

class Forgetful(SGD):
    def step(self):
        super().step()
        self.zero_grad()

def make(model, config):
    weights = list(model.parameters())
    return {}
"""


def trainer_with(expression, **keys):
    plugin = Plugin(entry="own.py:make", files={"own.py": SOURCE.format(expression).encode()})
    name = plugin.entry if expression else "adamw"
    settings = TrainConfig(batch_tokens=64, optimizer=name, **keys).resolved(CONFIG)
    model = build_model(CONFIG.shape(50), seed=0)
    return Trainer(model, settings, Plan(), Rank(CPU), optimizer_plugin=plugin)


def losses(trainer, factors=(0.2, 1.0, 0.5, 0.1)):
    found = []
    for factor in factors:
        loss, norm = trainer.backward(IDS[:, :-1], IDS[:, 1:])
        trainer.update(norm, factor)
        found.append(loss)
    return found


def test_torchs_adamw_gets_the_schedule_and_clipping_that_lmkilns_does():
    keys = {"weight_decay": 0.0, "clip": 0.1}
    own = trainer_with("AdamW(weights, config.lr, (config.beta1, config.beta2), 1e-8, 0)", **keys)
    assert losses(own) == pytest.approx(losses(trainer_with("", **keys)), abs=1e-5)


def test_a_step_that_drops_the_gradients_does_no_harm():
    assert losses(trainer_with("Forgetful(weights, 1)")) == losses(trainer_with("SGD(weights, 1)"))


@pytest.mark.parametrize(
    "expression",
    ["NAdam(weights)", "Adafactor(weights)", "[SGD(weights[:2], 0.1, 0.9), Adagrad(weights[2:])]"],
)
def test_its_state_comes_back_exactly(expression):
    first, second = trainer_with(expression), trainer_with(expression)
    losses(first)
    outline = json.loads(json.dumps(first.optimizer.outline()))
    saved = first.state()

    def fill(tensors):
        for name, tensor in tensors.items():
            tensor.copy_(saved[name])

    fill(model_state(second.model))
    second.optimizer.load(outline, fill)
    assert losses(second) == losses(first)


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("None", "should return a torch optimizer"),
        ("SGD(weights[1:])", "leaves out embedding"),
        ("SGD([dict(params=weights, rule=print)])", "has a builtin_function_or_method"),
    ],
)
def test_what_could_not_be_trained_or_saved_is_refused(expression, said):
    with pytest.raises(LmkilnError, match=said):
        trainer_with(expression).optimizer.outline()
