"""The sampled softmax: its draws, its loss, and its place in a run."""

import pytest
import torch
import torch.nn.functional as F

from lmkiln.distributed.ranks import ONE_RANK, Rank
from lmkiln.kernels.loss import IGNORE
from lmkiln.model.config import ModelConfig
from lmkiln.training.config import TrainConfig
from lmkiln.training.loop import train
from lmkiln.training.post_config import ChatConfig
from lmkiln.training.sampled_softmax import SampledSoftmax
from tests.helpers import random_model, read_log
from tests.training.curves import CPU, token_ids
from tests.training.test_step import trainer_of


def drawn(step, targets, seed=0):
    (softmax := SampledSoftmax(300, 64, seed, CPU)).draw(step, targets, ONE_RANK)
    return softmax.candidates


def test_the_candidates_depend_on_the_seed_the_step_and_its_tokens():
    targets = torch.from_numpy(token_ids(256))
    tokens = drawn(0, targets).tokens
    assert len(tokens.unique()) == 64 and targets.mode().values in tokens
    assert drawn(0, F.pad(targets.flip(0), (0, 9), value=IGNORE)).tokens.equal(tokens)
    for other in (drawn(1, targets), drawn(0, targets, seed=1), drawn(0, 299 - targets)):
        assert not other.tokens.equal(tokens)


def test_the_boosted_candidates_stand_for_the_whole_vocabulary():
    targets, values = torch.from_numpy(token_ids(256)), torch.rand(300)
    draws = (drawn(step, targets) for step in range(400))
    sums = [(values[x.tokens] * x.boosts.exp()).sum() for x in draws]
    assert torch.stack(sums).mean().item() == pytest.approx(values.sum().item(), rel=0.02)


@pytest.mark.parametrize("arch", ["gpt2", "modern"])
def test_the_loss_and_its_gradients_are_plain_pytorchs(arch):
    model, (inputs, targets) = random_model(arch), torch.randint(300, (2, 8, 32))
    targets[:, 3] = IGNORE
    trainer = trainer_of(model, micro_batch=3, train={"sampled_softmax": 64})
    trainer.draw_candidates(0, targets)
    loss, _ = trainer.backward(inputs, targets)

    tokens, boosts, _ = drawn(0, targets)
    scored = targets[targets != IGNORE][:, None]
    logits = model(inputs)[targets != IGNORE] @ model.head_weight.T
    is_own = tokens == scored
    is_own[:, -1] |= ~is_own.any(1)  # a target that was not drawn replaces the last candidate
    logits = logits.gather(1, scored).where(is_own, logits[:, tokens] + boosts)
    logits = model.softcap * (logits / model.softcap).tanh() if model.softcap else logits
    wanted = F.cross_entropy(logits, is_own.int().argmax(1), reduction="sum") / 256
    wanted.backward()
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    for ours, theirs in zip(trainer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)

    whole = model.loss(inputs, targets).item() / 256
    assert trainer.score(inputs, targets) == pytest.approx(whole, rel=1e-5) != loss
    trainer.draw_candidates(0, targets, whole=True)
    assert trainer.backward(inputs, targets)[0] == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize(
    ("model", "vocabulary", "keys", "count"),
    [
        ({"layers": 6, "width": 384, "context": 1024}, 32_768, {}, 8192),
        ({"layers": 12, "width": 768, "context": 1024}, 50_257, {}, 12_608),
        ({"layers": 18, "width": 2048, "context": 2048}, 50_257, {}, None),
        ({}, 4096, {}, None),
        ({"init": "base"}, 32_768, {}, None),
        ({}, 32_768, {"patience": 3}, None),
        ({"init": "base"}, 4096, {"sampled_softmax": 512}, 512),
        ({}, 300, {"sampled_softmax": 512}, None),
    ],
)
def test_auto_samples_where_a_new_models_head_is_costly(model, vocabulary, keys, count):
    shape = (config := ModelConfig(**model)).shape(vocabulary)
    assert TrainConfig(**keys).resolved(config).candidates(shape) == count
    assert ChatConfig().settings(shape, 100, published=False).candidates(shape) is None


def test_a_run_ends_on_the_whole_softmax_and_validates_on_it(new_job):
    logs = []
    for count in (64, "none"):
        root, job = new_job(20, train={"sampled_softmax": count, "lr": 1e-9, "adam_lr": 1e-9})
        train(job, Rank(CPU))
        logs.append(read_log(root))
    same = [abs(a["loss"] - b["loss"]) < 1e-5 for a, b in zip(*logs, strict=True)]
    assert same == [False] * 17 + [True] * 3
    assert logs[0][0]["start_loss"] == logs[1][0]["start_loss"]
