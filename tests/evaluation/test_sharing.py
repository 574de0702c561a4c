"""Evaluation as GPUs run it, on the CPU: several processes, half precision, and its checks."""

import json
import os
import signal
from dataclasses import dataclass, replace

import pytest
import torch

from lmkiln.data.shards.format import write_shards
from lmkiln.data.task_items import Choice, Task
from lmkiln.errors import LmkilnError
from lmkiln.evaluation import scoring, stage, validation
from lmkiln.evaluation.likelihood import Requests
from lmkiln.evaluation.scoring import evaluation_plan, on_every_rank, score_parts
from lmkiln.hardware.machine import Device, Machine
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.model.protocol import PLAIN
from tests.helpers import ARCHS, random_model, stored

TEXT = "We the people of the United States, in order to form a more perfect Union, "
WORDS = TEXT.split()
TASKS = {
    "choices": Task(
        choices=[
            Choice(query=" ".join(WORDS[:n]), choices=WORDS[n : n + 3], gold=n % 3)
            for n in range(1, 11)
        ]
    ),
    "one_passage": Task(passages=["We the people"]),  # fewer items than ranks
    "one_long_text": Task(texts=[TEXT * 12]),
}


@pytest.fixture
def evaluate(tmp_path, tokenizer):
    """Runs the stage's function on a plan, and returns its metrics in one flat mapping."""
    ids = tokenizer.encode_document(TEXT * 40)
    write_shards([ids], tmp_path / "val", 600, tokenizer.hash, text_bytes=len(TEXT) * 40)

    def evaluate(model, **plan):
        folder, out = stored(model, tokenizer, tmp_path / "model"), tmp_path / "metrics.json"
        stage.evaluate(folder, tmp_path / "val", TASKS, out, Plan(**plan))
        metrics = json.loads(out.read_text())
        nested = {name: metrics.pop(name) for name in TASKS}
        return metrics | {f"{n}.{key}": x for n in nested for key, x in nested[n].items()}

    return evaluate


@pytest.mark.parametrize("processes", [2, 3])
def test_several_processes_give_the_scores_of_one(processes, evaluate, capsys):
    model = random_model("speedrun", 600)
    shared = evaluate(model, processes=processes)
    assert "evaluate 100%" in capsys.readouterr().out
    assert shared == pytest.approx(evaluate(model), rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("arch", ARCHS)
def test_half_precision_scores_as_fp32_does_within_the_error(arch, precision, evaluate, capsys):
    model = random_model(arch, 600)
    half, full = evaluate(model, precision=precision), evaluate(model)
    assert "warning" not in capsys.readouterr().out
    assert half["val_loss"] != full["val_loss"]
    assert half["val_loss"] == pytest.approx(full["val_loss"], abs=3e-3)
    for key in ("choices.acc", "choices.acc_norm", "one_long_text.perplexity"):
        assert half[key] == pytest.approx(full[key], abs=full[f"{key}_stderr"])


@pytest.mark.parametrize(
    ("precision", "offset", "said"),
    [("bf16", 300, "from fp32's"), ("fp16", 1e5, "a loss is not finite")],
)
def test_half_precision_that_is_off_gives_way_to_fp32(precision, offset, said, evaluate, capsys):
    """As in GPT-2, all logits share an offset, which costs fp32 nothing and half precision much."""
    model = random_model("gpt2", 600)
    with torch.no_grad():
        model.embedding[:, 0], model.final_norm.weight[0], model.final_norm.bias[0] = 1, 0, offset
    half = evaluate(model, precision=precision, processes=2)
    warnings = [line for line in capsys.readouterr().out.splitlines() if "warning" in line]
    assert len(warnings) == 1 + len(TASKS) and all(said in line for line in warnings)
    assert half["val_loss"] == pytest.approx(evaluate(model)["val_loss"], rel=1e-4)


def test_an_overflow_after_the_first_batch_is_scored_again_in_fp32(capsys):
    model = random_model("speedrun")
    part = LateOverflow("task", [([1, 2], [[3, 4]])])
    assert score_parts(model, [part], Plan(precision="fp16")) == score_parts(model, [part], Plan())
    assert "task is not scored in fp16: a loss is not finite." in capsys.readouterr().out


@dataclass(frozen=True)
class LateOverflow(Requests):
    def score(self, model, execution, rank, advance):
        scores = super().score(model, execution, rank, advance)
        if execution.dtype == torch.float16:
            scores[-1][-1].log_probabilities[-1] = -torch.inf
        return scores


@pytest.mark.parametrize("works", [True, False])
def test_only_validation_is_compiled_for_one_shape_and_if_that_works(
    works, evaluate, monkeypatch, capsys
):
    shapes = set()

    def compiled(block, x, *arguments):
        shapes.add(x.shape)
        assert works, "no compiler"
        return block.compute(x, *arguments)

    def execution_of(plan, context, device):
        return replace(PLAIN, run_block=compiled, fixed_shapes=True) if plan.compile else PLAIN

    monkeypatch.setattr(scoring, "execution_of", execution_of)
    monkeypatch.setattr(validation, "BATCH_TOKENS", 7 * 32)
    model = random_model("llama", 600)
    assert evaluate(model, compile=True) == pytest.approx(evaluate(model), rel=1e-6)
    assert shapes == {(7, 32, 64)}
    assert ("not scored in compiled fp32: it fails" in capsys.readouterr().out) != works


def fail_on_rank_one(rank, report):
    if rank.index == 1:
        raise RuntimeError("the GPU fell off the bus")


def die_on_rank_one(rank, report):
    if rank.index == 1:
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("work", "said"), [(fail_on_rank_one, "fell off the bus"), (die_on_rank_one, "killed")]
)
def test_a_rank_that_fails_is_an_error_with_its_reason(work, said):
    with pytest.raises(LmkilnError, match=f"One of 2 evaluating processes .*{said}"):
        on_every_rank(work, Plan(processes=2), 120, lambda done: None)


def machine(*capabilities, compiler="g++"):
    gpus = [
        Device(type="cuda", name="card", memory_bytes=2**34, capability=n, native_bf16=n >= 80)
        for n in capabilities
    ]
    cpu = Device(type="cpu", name="cpu", memory_bytes=2**34, native_bf16=True)
    versions = {"system": "Linux", "torch": "2", "triton": "3", "compiler": compiler}
    return Machine(**versions, cores=8, cpu=cpu, accelerators=gpus)


@pytest.mark.parametrize(
    ("here", "tokens", "wanted"),
    [
        (machine(), 10**8, ("cpu", 1, "fp32", False)),
        (machine(75), 10**6, ("cuda", 1, "fp16", False)),
        (machine(*[90] * 8), 10**6, ("cuda", 1, "bf16", False)),
        (machine(*[90] * 8), 10**7, ("cuda", 8, "bf16", False)),
        (machine(89, 75), 10**7, ("cuda", 2, "fp16", False)),
        (machine(89), 10**8, ("cuda", 1, "bf16", True)),
        (machine(89, compiler=None), 10**8, ("cuda", 1, "bf16", False)),
    ],
)
def test_the_plan_suits_the_gpus_and_the_amount_of_work(here, tokens, wanted):
    shape = ModelConfig(layers=12, width=768, context=1024).shape(50257)
    plan = evaluation_plan(here, shape, tokens, tokens)
    assert (plan.device, plan.processes, plan.precision, plan.compile) == wanted
