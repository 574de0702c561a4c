import copy
import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lmkiln.data.shards.format import TokenStream
from lmkiln.distributed import data_parallel
from lmkiln.distributed.ranks import Axis, Mesh, Rank
from lmkiln.errors import LmkilnError
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.model.protocol import Execution, cross_entropy
from lmkiln.model.transformer import Transformer
from lmkiln.optim import adamw
from lmkiln.training.config import TrainConfig
from lmkiln.training.history import why_skip
from lmkiln.training.placement import place
from lmkiln.training.step import Trainer
from tests.helpers import ARCHS, attention_on, random_model


def trainer_of(model, optimizer="muon", train=(), **plan):
    """On the model's device."""
    keys = {"batch_tokens": 256, "optimizer": optimizer} | dict(train)
    settings = TrainConfig(**keys).resolved(model.shape)
    plan = Plan(**{"device": model.device.type, "micro_batch": 8} | plan)
    return Trainer(copy.deepcopy(model), settings, plan, Rank(model.device))


def batch(device="cpu"):
    return torch.randint(300, (2, 8, 32)).to(device).unbind()


@pytest.mark.parametrize("arch", [arch for arch in ARCHS if arch != "speedrun3"])
def test_an_adamw_step_is_plain_pytorchs(arch, device):
    model, (inputs, targets) = random_model(arch, layers=3).to(device), batch(device)
    trainer = trainer_of(
        model, "adamw", micro_batch=3, recompute=True, attention=attention_on(device)
    )
    weights = dict(model.named_parameters())
    mixes = [weights.pop(n) for n in list(weights) if n.endswith(("_mix", "taps", "_gain"))]
    pairs = [weights.pop("bigrams")] if "bigrams" in weights else []
    vectors = [w for w in weights.values() if w.ndim == 1]
    groups = [
        {"params": mixes, "weight_decay": 0.0, "lr": 5 * trainer.settings.lr / 2},
        {"params": pairs, "weight_decay": 0.1, "lr": 2 * trainer.settings.lr / 2},
        {"params": [w for w in weights.values() if w.ndim == 2], "weight_decay": 0.1},
        {"params": vectors, "weight_decay": 0.0},
    ]
    plain = torch.optim.AdamW(groups, trainer.settings.lr / 2, betas=(0.9, 0.95))
    logits = model.logits(model(inputs))
    wanted = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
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
def test_beside_muon_each_weight_takes_its_own_kind_of_step(arch, embedding_rate, device):
    start = random_model(arch, kv_heads=2).to(device)
    trainer = trainer_of(start)
    trainer.update(trainer.backward(*batch(device))[1], lr_factor=1)
    moved = {name: w - start.get_parameter(name) for name, w in trainer.model.named_parameters()}
    # Adam's first step is its rate in each entry, and Muon's is its rate in each row of a part.
    rate = embedding_rate * trainer.settings.adam_lr
    assert moved["embedding"].abs().max().item() == pytest.approx(rate, rel=1e-3)
    for part in moved["blocks.0.qkv.weight"].split(start.shape.qkv_rows):
        assert part.norm(dim=1).mean().item() == pytest.approx(trainer.settings.lr, rel=0.2)
    keys = moved["blocks.0.qkv.weight"].split(start.shape.qkv_rows)[1]
    assert torch.linalg.cond(keys.cpu()) < 3


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize(
    ("rates", "rate"), [({}, 1e-3), ({"lr": 0.02}, 0.02), ({"lr": 0.02, "adam_lr": 0.005}, 0.005)]
)
def test_adapters_step_at_the_rate_that_was_given(optimizer, rates, rate):
    config = ModelConfig(arch="llama", init="hf:some/model", lora_rank=4, context=32)
    settings = TrainConfig(batch_tokens=256, optimizer=optimizer, **rates).resolved(config)
    start = random_model("llama")
    model = Transformer(config.shape(300, base=start.shape))
    model.initialise(0)
    model.load_state_dict(start.state_dict(), strict=False)
    trainer = Trainer(model, settings, Plan(micro_batch=8), Rank(model.device))
    trainer.update(trainer.backward(*batch())[1], lr_factor=1)
    assert model.blocks[0].up.lora_out.abs().max().item() == pytest.approx(rate, rel=1e-3)


def test_an_fp16_overflow_repeats_the_step_with_a_lower_scale(device):
    model, data = random_model("modern").to(device), batch(device)
    half = trainer_of(model, precision="fp16")
    half.loss_scale.value = 2.0**30
    assert half.backward(*data) == pytest.approx(trainer_of(model).backward(*data), rel=5e-3)
    assert 1 < half.loss_scale.value < 2.0**30


@pytest.mark.parametrize("arch", ["modern", "llama"])
def test_fp16_matches_fp32_with_activations_whose_product_is_out_of_its_range(arch, device):
    model, data, largest = random_model(arch).to(device), batch(device), []
    for block in model.blocks:
        block.up.weight.data.mul_(200)
    exact, half = trainer_of(model), trainer_of(model, precision="fp16")
    exact.model.blocks[0].down.register_forward_pre_hook(lambda _, x: largest.append(x[0].max()))
    assert half.backward(*data) == pytest.approx(exact.backward(*data), rel=5e-3)
    assert largest[0] > 2 * torch.finfo(torch.float16).max
    assert half.loss_scale.value >= 2**14
    for ours, wanted in zip(half.model.parameters(), exact.model.parameters(), strict=True):
        assert (ours.grad - wanted.grad).norm() / wanted.grad.norm() < 3e-2


@pytest.mark.parametrize("part", ["loss", "gradient"])
def test_what_no_loss_scale_cures_is_named_and_leaves_the_scale_alone(part):
    trainer, passes = trainer_of(random_model("modern"), precision="fp16"), []
    trainer.heartbeat = lambda: passes.append(trainer.loss_scale.value)
    if part == "loss":
        trainer.model.blocks[0].up.weight.data.mul_(1e6)
    else:
        trainer.model.embedding_norm.register_full_backward_pre_hook(
            lambda _, grads: (grads[0] * math.nan,)
        )
    reason = why_skip(*trainer.backward(*batch()), [], fp16=True)
    assert reason.startswith(f"the {part} is not finite")
    assert len(passes) == (1 if part == "loss" else 17) and trainer.loss_scale.value == 2**16


def test_weights_are_cast_once_a_step_and_never_used_stale(device):
    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function.__name__.startswith("_to_copy") and arguments[0].shape in shapes:
                single.append(arguments[0].shape)
            return function(*arguments, **(keywords or {}))

    trainer = trainer_of(random_model("modern").to(device), precision="fp16", micro_batch=4)
    shapes, single, data = {w.shape for w in trainer.model.matmul_weights()}, [], batch(device)
    with Casts():
        before, norm = trainer.backward(*data)
    assert single == []
    trainer.update(norm, 1.0)
    after = trainer.model.loss(*data, trainer.execution).item() / 256
    assert trainer.backward(*data)[0] == pytest.approx(after, rel=1e-4) != before


def limit_to(trainer, sequences, monkeypatch):
    """Stands in for a GPU on which another program has taken the rest of the memory."""
    real = trainer.model.loss

    def loss(inputs, *others):
        result = real(inputs, *others)
        if len(inputs) > sequences:
            result.backward()  # leaves a part of a gradient behind
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    monkeypatch.setattr(trainer.model, "loss", loss)


def test_running_out_of_memory_lowers_the_micro_batch_and_nothing_else(monkeypatch, device):
    model, data = random_model("modern").to(device), batch(device)
    roomy, tight = trainer_of(model), trainer_of(model)
    limit_to(tight, 3, monkeypatch)
    assert tight.backward(*data) == pytest.approx(roomy.backward(*data))
    torch.testing.assert_close(tight.gradients.values, roomy.gradients.values)
    assert tight.plan.micro_batch == 2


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
@pytest.mark.parametrize("arch", ["lfm2", "speedrun2"])
def test_the_forward_and_backward_capture_as_one_graph(arch):
    config = ModelConfig(arch=arch, layers=3, heads=12, width=768, context=1024)
    with torch.device("meta"):
        model, tokens = Transformer(config.shape(50_257)), torch.zeros(8, 1024, dtype=torch.long)
    execution = replace(Execution(), dtype=torch.bfloat16)
    captured = torch.compile(model.loss, fullgraph=True, backend="aot_eager")
    captured(tokens, tokens, execution).backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.slow
def test_compiling_changes_nothing_and_happens_once_as_batches_rates_and_windows_move(device):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    model, data = random_model("speedrun2", layers=5).to(device), batch(device)
    stream = TokenStream([torch.randint(300, (150,)).numpy()])
    eager, graphs = trainer_of(model), []
    attention = "strips" if device.type == "cpu" else attention_on(device)
    compiled = trainer_of(model, micro_batch=3, compile=True, attention=attention)
    for factor in (1.0, 0.5):
        for trainer in (eager, compiled):
            trainer.model.set_step(round(10 * factor), 20)
        results = [trainer.backward(*data) for trainer in (eager, compiled)]
        assert results[1] == pytest.approx(results[0], rel=1e-4)
        for ours, wanted in zip(compiled.model.parameters(), eager.model.parameters(), strict=True):
            assert (ours.grad - wanted.grad).norm() < 1e-3 * wanted.grad.norm()
        for trainer in (eager, compiled):
            trainer.update(results[0][1], factor)
        assert compiled.validate(stream) == pytest.approx(eager.validate(stream), rel=1e-4)
        graphs.append(counters["stats"]["unique_graphs"])
    # In training and in validation: the embedding, the skips, every block, the last norm.
    assert graphs == [9, 9]  # and the loss's rows, for both


def captured(trainer):
    """Its step goes through the compiler's graphs, without the time that generating code takes."""
    torch.compiler.reset()
    capture = partial(torch.compile, fullgraph=True, dynamic=False, backend="aot_eager")
    run_block = capture(trainer.execution.run_block)
    trainer.execution = replace(trainer.execution, run_block=run_block, fuse=capture)
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gpt2", "speedrun2", "adapters"])
def test_gradients_that_a_captured_graph_adds_are_autograds(arch):
    model, data = random_model("lfm2" if arch == "adapters" else arch, layers=3), batch()
    if arch == "adapters":
        model = Transformer(model.shape.model_copy(update={"lora_rank": 4}))
        for weight in model.parameters():
            weight.data.normal_(std=0.1)
    trainer = captured(trainer_of(model, micro_batch=4))
    (model.loss(*data) / 256).backward()
    trainer.backward(*data)
    for ours, wanted in zip(trainer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, wanted.grad)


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


@pytest.mark.parametrize(("arch", "capture"), [("speedrun", False), ("gpt2", True)])
def test_gradients_are_sent_once_as_they_are_ready_and_the_heads_first(arch, capture, monkeypatch):
    sent, last_block = [], []

    def all_reduce(bucket, group, async_op):
        sent.append((bucket.clone(), torch._C._current_graph_task_id() != -1))
        last_block.append(trainer.model.blocks[-1].down.weight.grad.clone())
        return SimpleNamespace(wait=lambda: None)

    monkeypatch.setattr(data_parallel, "BUCKET_ROWS", 16)
    monkeypatch.setattr(data_parallel, "dist", SimpleNamespace(all_reduce=all_reduce))
    trainer = trainer_of(random_model(arch, layers=3), micro_batch=4)
    trainer.rank = Rank(torch.device("cpu"), 0, world_size=2)
    mesh = Mesh(data=Axis(0, 2), stage=Axis())
    trainer.gradients = place(trainer.model, trainer.settings, trainer.plan, trainer.rank, mesh)
    trainer = captured(trainer) if capture else trainer
    trainer.backward(*batch())
    buckets, during_backward = zip(*sent, strict=True)
    assert len(buckets) > 3 and all(during_backward)
    assert torch.equal(torch.cat(buckets[::-1]), trainer.gradients.buffer)
    if arch != "gpt2":  # whose head is its embedding, and so is ready last
        assert torch.equal(buckets[0][:-1].flatten(), trainer.model.head.grad.flatten())
        assert not torch.equal(last_block[0], last_block[-1])  # no block had finished


def twice(model, *arguments):
    return 2 * cross_entropy(model, *arguments)


def test_an_objectives_own_loss_is_trained_and_validated():
    plain, data = trainer_of(model := random_model("lfm2")), batch()
    own = Trainer(copy.deepcopy(model), plain.settings, plain.plan, plain.rank, criterion=twice)
    assert own.backward(*data) == pytest.approx([2 * x for x in plain.backward(*data)])
    assert own.score(*data) == pytest.approx(2 * plain.score(*data))
