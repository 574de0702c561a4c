"""One step of each layout against one process: the loss, every gradient, the update, validation."""

import os
import subprocess
import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch

from lmkiln.data.shards.format import TokenStream
from lmkiln.data.shards.order import share
from lmkiln.distributed.ranks import Rank
from lmkiln.distributed.tensors import gradient_of
from lmkiln.hardware.plan import Plan
from lmkiln.kernels.loss import IGNORE
from lmkiln.model.config import ModelConfig
from lmkiln.model.transformer import Transformer
from lmkiln.training.config import TrainConfig
from lmkiln.training.norms import LayerNorms
from lmkiln.training.state import gather
from lmkiln.training.step import Trainer
from tests.distributed.layouts import LAYOUTS as SPLIT
from tests.distributed.layouts import on_ranks

LAYOUTS = SPLIT | {"data": {"processes": 2}, "FSDP2": {"processes": 2, "shard": True}}
SEQUENCES, CONTEXT = 7, 16
SAMPLED = {"sampled_softmax": 64}
ADAPTERS = {"lora_rank": 4, "packed": True}
# A layout, an architecture, and what departs from the usual shape and plan.
CASES = [
    ("tensor", "gpt2", {"dropout": 0.1}, {}),
    ("tensor", "speedrun2", {"end_of_text": 7}, {"recompute": True}),
    ("tensor", "lfm2", {}, {"precision": "fp16"}),
    ("tensor", "speedrun3", {"end_of_text": 7} | SAMPLED, {}),
    ("data", "speedrun3", {"end_of_text": 7} | SAMPLED, {}),
    ("FSDP2", "speedrun3", SAMPLED, {}),
    ("pipeline", "lfm2", SAMPLED, {}),
    ("tensor", "qwen3", ADAPTERS | {"tuned_tables": True}, {}),
    ("pipeline", "gpt2", {"dropout": 0.1}, {"recompute": True}),
    ("pipeline", "llama", ADAPTERS, {}),
    ("pipeline", "modern", {}, {"precision": "fp16"}),
    ("tensor 4", "qwen2", {"kv_heads": 4, "vocab_size": 130}, {}),  # one rank has only padding
    ("pipeline 4", "lfm2", {"tied_head": True}, {}),
    ("tensor, pipeline", "llama", {"tied_head": True}, {}),
    ("tensor, data", "modern", {}, {}),
    ("tensor, FSDP2", "lfm2", {}, {}),
    ("pipeline, data", "modern", {}, {"micro_batch": 1}),
    ("pipeline, FSDP2", "gpt2", {}, {"micro_batch": 1}),
    ("pipeline, FSDP2 once", "modern", {}, {"micro_batch": 1}),
]


def step(arch, departures, plan, rank):
    torch.manual_seed(0)
    config = ModelConfig(arch=arch, layers=3, heads=4, width=32, context=CONTEXT)
    departures = dict(departures)
    sampled = departures.pop("sampled_softmax", "none")
    grouped = {} if arch == "gpt2" else {"kv_heads": 2}
    model = Transformer(shape := config.shape(300).model_copy(update=grouped | departures))
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.1)
    inputs, targets = torch.randint(shape.vocab_size, (2, SEQUENCES, CONTEXT))
    targets[:, 3] = IGNORE
    if shape.packed:
        inputs[:, 5].bitwise_not_()
    held_out = TokenStream([torch.randint(shape.vocab_size, (5 * CONTEXT + 3,)).numpy()])
    train = TrainConfig(batch_tokens=SEQUENCES * CONTEXT, clip=0.05, sampled_softmax=sampled)
    trainer = Trainer(model, train.resolved(shape), plan, rank)

    rows = list(share(SEQUENCES, trainer.mesh.data.index, trainer.mesh.data.size))
    trainer.draw_candidates(3, targets[rows])
    loss, norm = trainer.backward(inputs[rows], targets[rows], torch.tensor(rows))
    trained = [x for x in model.trained_weights().items() if x[0] != "ngrams"]  # see its state
    gradients = gather({name: gradient_of(w) for name, w in trained}, rank)
    layers = LayerNorms(trainer)
    trainer.update(norm, 1.0)
    norms = layers.after_update().items()
    tensors = {
        f"model.{kind} of {k}": torch.tensor(x) for kind, own in norms for k, x in own.items()
    }
    tensors |= gradients | gather(trainer.state(), rank)
    return (loss, norm, trainer.validate(held_out)), {n: x.numpy() for n, x in tensors.items()}


def plan_of(layout, extras):
    return Plan(**{"micro_batch": 2} | LAYOUTS[layout] | extras)


@pytest.fixture(scope="module")
def results():
    found = {}
    for processes in (2, 4):
        cases = [n for n, case in enumerate(CASES) if LAYOUTS[case[0]]["processes"] == processes]
        works = [partial(step, *CASES[n][1:3], plan_of(CASES[n][0], CASES[n][3])) for n in cases]
        found |= zip(cases, on_ranks(processes, works), strict=True)
    return found


@pytest.mark.slow
def test_a_step_is_that_of_one_process(results):
    for number, (layout, arch, departures, extras) in enumerate(CASES):
        tolerance = 2e-2 if "precision" in extras else 1e-4
        wanted, tensors = step(arch, departures, Plan(micro_batch=7), Rank(torch.device("cpu")))
        assert wanted[1] > 0.05, "the gradient is clipped"
        for numbers, _ in results[number]:
            assert numbers == results[number][0][0], (layout, arch)
            assert numbers == pytest.approx(wanted, rel=tolerance), (layout, arch)
        found = results[number][0][1]
        assert found.keys() == tensors.keys()
        for name, values in tensors.items():
            # Adam's first step is a sign, which rounding flips near zero.
            if not name.startswith("model.") or "precision" not in extras:
                error = abs(found[name] - values).mean() / max(abs(values).mean(), 1e-7)
                assert error < 10 * tolerance, (layout, arch, name)


def fused_errors():
    """For Triton's interpreter. Its blocks add into the stream, which these layouts hold too."""
    cases = [("lfm2", "pipeline"), ("speedrun2", None), ("llama", "pipeline")]
    plans = [Plan(**LAYOUTS.get(x, {"processes": 2, "shard": True})) for _, x in cases]
    plans = [plan.but(micro_batch=4, block="triton-mlp") for plan in plans]
    plans[-1] = plans[-1].but(recompute=True)
    works = [partial(step, arch, {}, plan) for (arch, _), plan in zip(cases, plans, strict=True)]
    for (arch, _), ((numbers, _), _) in zip(cases, on_ranks(2, works), strict=True):
        wanted, _ = step(arch, {}, Plan(micro_batch=7), Rank(torch.device("cpu")))
        print(max(abs(a / b - 1) for a, b in zip(numbers, wanted, strict=True)))


@pytest.mark.slow
@pytest.mark.long
def test_tritons_blocks_give_the_same_step_in_a_pipeline_and_sharded():
    pytest.importorskip("triton")
    command = [sys.executable, "-c", f"from {__name__} import fused_errors; fused_errors()"]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"})
    errors = list(map(float, output.split()))
    assert len(errors) == 3 and max(errors) < 1e-4


def collectives(plan, rank):
    """The step's numbers, and the collectives that it took."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        numbers, _ = step("modern", {}, plan, rank)
    return numbers, {event.name for event in profiler.events() if event.name.startswith("c10d::")}


@pytest.mark.slow
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.long)])
def test_no_layout_takes_the_coalesced_collectives_that_corrupt_gloos_heap(compile):
    """Compiled, the ranks also share one cache, although their groups differ."""
    wanted, _ = step("modern", {}, Plan(micro_batch=7), Rank(torch.device("cpu")))
    for layout in ["tensor, FSDP2", *["tensor, pipeline"] * compile]:
        work = partial(collectives, plan_of(layout, {"compile": compile}))
        for numbers, names in on_ranks(4, [work])[0]:
            assert numbers == pytest.approx(wanted, rel=1e-4), layout
            assert "c10d::allreduce_" in names and not [x for x in names if "coalesced" in x]


# With several micro-batches, so that a pipeline has some in flight at once.
COMPILED = [
    ("pipeline", "gpt2", {"micro_batch": 1}),
    ("pipeline", "modern", {"recompute": True}),
    ("tensor", "modern", {}),
    ("FSDP2", "modern", {}),
]


def compiled_step(backend, arch, plan, rank):
    with patch("torch.compile", partial(torch.compile, backend=backend)):
        return step(arch, {}, plan.but(compile=True), rank)


@pytest.mark.slow
@pytest.mark.long  # but `make test-core` runs the first, on the oldest torch
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_layouts_take_the_step_of_one_process(backend):
    """`aot_eager` traces and differentiates as Inductor does, and spares it minutes of C++."""
    works = [partial(compiled_step, backend, arch, plan_of(x, own)) for x, arch, own in COMPILED]
    for case, ((numbers, found), _) in zip(COMPILED, on_ranks(2, works), strict=True):
        wanted, tensors = step(case[1], {}, Plan(micro_batch=7), Rank(torch.device("cpu")))
        assert numbers == pytest.approx(wanted, rel=1e-4), case
        for name, values in tensors.items():
            error = abs(found[name] - values).mean() / max(abs(values).mean(), 1e-7)
            assert error < 1e-3, (case, name)
