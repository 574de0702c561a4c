import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lmkiln.errors import LmkilnError
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.ranks import Rank
from lmkiln.model.config import ModelConfig
from lmkiln.model.transformer import Execution, Transformer
from lmkiln.optim import adamw, gradients
from lmkiln.training.config import TrainConfig
from lmkiln.training.step import Trainer
from tests.helpers import ARCHS, random_model

RANK = Rank(torch.device("cpu"))


def trainer_of(model, optimizer="muon", **plan):
    settings = TrainConfig(batch_tokens=256, optimizer=optimizer).resolved(model.shape)
    return Trainer(copy.deepcopy(model), settings, Plan(**{"micro_batch": 8} | plan), RANK)


def batch():
    return torch.randint(300, (2, 8, 32)).unbind()


@pytest.mark.parametrize("arch", ARCHS)
def test_an_adamw_step_is_plain_pytorchs(arch):
    model, (inputs, targets) = random_model(arch, layers=3), batch()
    trainer = trainer_of(model, "adamw", micro_batch=3, recompute=True, attention="flash")
    mixes = [w for name, w in model.named_parameters() if name.endswith("_mix")]
    vectors = [w for name, w in model.named_parameters() if w.ndim == 1 and "_mix" not in name]
    groups = [
        {"params": mixes, "weight_decay": 0.0, "lr": 5 * trainer.settings.lr / 2},
        {"params": [w for w in model.parameters() if w.ndim == 2], "weight_decay": 0.1},
        {"params": vectors, "weight_decay": 0.0},
    ]
    plain = torch.optim.AdamW(groups, trainer.settings.lr / 2, betas=(0.9, 0.95))
    wanted = torch.nn.functional.cross_entropy(model.logits(model(inputs)).mT, targets)
    wanted.backward()
    wanted_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    plain.step()

    loss, norm = trainer.backward(inputs, targets)
    trainer.update(norm, lr_factor=0.5)
    assert (loss, norm) == pytest.approx((wanted.item(), wanted_norm.item()), rel=1e-5)
    for ours, theirs in zip(trainer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
        clear = theirs.grad.abs() > 1e-6  # Adam turns rounding noise near zero into whole steps
        torch.testing.assert_close(ours[clear], theirs[clear])


@pytest.mark.parametrize(("arch", "embedding_rate"), [("modern", 2), ("llama", 1)])
def test_beside_muon_each_weight_takes_its_own_kind_of_step(arch, embedding_rate):
    start = random_model(arch, kv_heads=2)
    trainer = trainer_of(start)
    trainer.update(trainer.backward(*batch())[1], lr_factor=1)
    moved = {name: w - start.get_parameter(name) for name, w in trainer.model.named_parameters()}
    # Adam's first step is its rate in each entry, and Muon's is its rate in each row of a part.
    rate = embedding_rate * trainer.settings.adam_lr
    assert moved["embedding"].abs().max().item() == pytest.approx(rate, rel=1e-3)
    for part in moved["blocks.0.qkv.weight"].split(start.shape.qkv_rows):
        assert part.norm(dim=1).mean().item() == pytest.approx(trainer.settings.lr, rel=0.2)
    keys = moved["blocks.0.qkv.weight"].split(start.shape.qkv_rows)[1]
    assert torch.linalg.cond(keys) < 3


def test_an_fp16_overflow_repeats_the_step_with_a_lower_scale():
    model, data = random_model("modern"), batch()
    half = trainer_of(model, precision="fp16")
    half.loss_scale.value = 2.0**30
    assert half.backward(*data) == pytest.approx(trainer_of(model).backward(*data), rel=5e-3)
    assert 1 < half.loss_scale.value < 2.0**30


def limit_to(trainer, sequences, monkeypatch):
    """Stands in for a card on which another program has taken the rest of the memory."""
    real = trainer.model.loss

    def loss(inputs, targets, execution):
        result = real(inputs, targets, execution)
        if len(inputs) > sequences:
            result.backward()  # leaves a part of a gradient behind
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    monkeypatch.setattr(trainer.model, "loss", loss)


def test_running_out_of_memory_lowers_the_micro_batch_and_nothing_else(monkeypatch, capsys):
    model, data = random_model("modern"), batch()
    roomy, tight = trainer_of(model), trainer_of(model)
    limit_to(tight, 3, monkeypatch)
    assert tight.backward(*data) == pytest.approx(roomy.backward(*data))
    torch.testing.assert_close(tight.gradients.values, roomy.gradients.values)
    assert tight.plan.micro_batch == 2
    assert "ran out of memory, and goes on" in capsys.readouterr().out


def test_when_nothing_fits_the_error_says_what_to_shrink(monkeypatch):
    trainer = trainer_of(random_model("modern"))
    limit_to(trainer, 0, monkeypatch)
    with pytest.raises(LmkilnError, match=r"lower model\.context"):
        trainer.backward(*batch())
    assert trainer.plan.recompute


def test_micro_batches_never_read_a_value_back_from_the_device():
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.add(function.__name__.split(".")[0])
            return function(*arguments, **(keywords or {}))

    trainer, data, seen = trainer_of(random_model("modern"), micro_batch=2), batch(), set()
    with Operations():
        trainer.accumulate(*data)
    assert "mm" in seen
    assert not seen & {"_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal"}


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
def test_the_124m_forward_and_backward_capture_as_one_graph(arch):
    config = ModelConfig(arch=arch, layers=12, heads=12, width=768, context=1024)
    with torch.device("meta"):
        model, tokens = Transformer(config.shape(50_257)), torch.zeros(8, 1024, dtype=torch.long)
    execution = replace(Execution(), dtype=torch.bfloat16)
    captured = torch.compile(model.loss, fullgraph=True, backend="aot_eager")
    captured(tokens, tokens, execution).backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.slow
def test_compiling_changes_nothing_and_happens_once_as_batches_rates_and_windows_move():
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    model, data = random_model("speedrun", layers=3), batch()
    eager = trainer_of(model)
    compiled = trainer_of(model, micro_batch=3, compile=True, attention="strips")
    for factor in (1.0, 0.5):
        for trainer in (eager, compiled):
            trainer.model.windows = model.shape.windows(factor)
        results = [trainer.backward(*data) for trainer in (eager, compiled)]
        assert results[1] == pytest.approx(results[0], rel=1e-4)
        for trainer in (eager, compiled):
            trainer.update(results[0][1], factor)
    assert counters["stats"]["unique_graphs"] == 1  # one block serves every layer


@pytest.mark.parametrize("arch", ARCHS)
def test_only_the_loss_and_norm_are_ever_read_from_the_device(arch, monkeypatch):
    """A tensor on `meta` has no values, so any other wait for the device would raise."""
    monkeypatch.setattr(adamw, "adamw", lambda *_, **__: None)  # torch's fused one has no `meta`
    config = ModelConfig(arch=arch, context=32)
    plan, rank = Plan(micro_batch=3, precision="bf16"), Rank(torch.device("meta"))
    trainer = Trainer(Transformer(config.shape(300)), TrainConfig().resolved(config), plan, rank)
    inputs, targets = (part.to("meta") for part in batch())
    trainer.accumulate(inputs, targets, last=True)
    trainer.optimizer.step(1.0)
    with pytest.raises(NotImplementedError, match="meta tensor") as read:
        trainer.backward(inputs, targets)
    assert read.traceback[-1].name == "loss_and_norm"


def test_gradients_are_sent_once_a_step_while_the_last_backward_pass_runs(monkeypatch):
    sent = []

    def all_reduce(bucket, async_op):
        sent.append((bucket.clone(), torch._C._current_graph_task_id() != -1))
        return SimpleNamespace(wait=lambda: None)

    monkeypatch.setattr(gradients, "BUCKET_ROWS", 16)
    monkeypatch.setattr(
        gradients, "dist", SimpleNamespace(all_reduce=all_reduce, is_initialized=lambda: True)
    )
    trainer = trainer_of(random_model("modern"), micro_batch=3)
    trainer.rank = Rank(torch.device("cpu"), 0, world_size=2)
    trainer.backward(*batch())
    buckets, during_backward = zip(*sent, strict=True)
    assert len(buckets) > 3 and all(during_backward)
    assert torch.equal(torch.cat(buckets[::-1]), trainer.gradients.buffer)
