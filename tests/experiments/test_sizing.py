"""`lmkiln size`: its choices on machines that are described, and once on this one."""

import math
import re
from dataclasses import replace

import pytest
import torch

from lmkiln.cli.main import main
from lmkiln.errors import LmkilnError
from lmkiln.experiments.run_time import Pace, RunTime, run_time
from lmkiln.experiments.sizing import Sizer, batch_for, usual_tokens
from lmkiln.hardware import discovery, nvidia
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.probe import require_usable_gpus
from lmkiln.recipe.params import Params
from lmkiln.recipe.params_file import load_params, with_values
from lmkiln.runner.workspaces import create_workspace
from lmkiln.tuning.search import DoesNotFit
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.workload import workload_of
from tests.helpers import Workspace, write_lines

PARAMS = Params(model={"arch": "lfm2"}, train={"max_epochs": 4})
RUN = RunTime(PARAMS, Pace(importing=1, device=0), val_tokens=100_000)


def sizer(flops, data=1e12, widest=10**6, gain=0, run=RUN, compiled=False):
    def time(workload):
        if workload.shape.width > widest:
            raise DoesNotFit("too large")
        speed = flops * (workload.shape.width / 64) ** gain / workload.shape.flops_per_token
        plan = Plan(micro_batch=8, attention="flash", compile=compiled)
        return Trial(
            plan=plan, verdict="chosen", tokens_per_second=speed, val_tokens_per_second=3 * speed
        )

    return Sizer(PARAMS, workload_of(PARAMS.model, PARAMS.train, 4096), {"": data}, time, run)


@pytest.mark.parametrize(
    ("flops", "seconds"), [(4e10, 60), (4e10, 600), (1e14, 7200), (3e15, 86400)]
)
def test_the_run_fills_the_time_whatever_the_first_guess(flops, seconds):
    first, *others = (sizer(flops).for_time(seconds, guess * flops) for guess in (1, 0.1, 10))
    assert all(other.workload.shape == first.workload.shape for other in others)
    taken = RUN.seconds(first.workload, first.trial)
    assert 0.98 * seconds < taken <= seconds and not first.limits
    train = with_values(PARAMS, first.values).train
    assert train.tokens == first.workload.tokens and "auto" not in (train.lr, train.adam_lr)


@pytest.mark.parametrize(
    ("changes", "compiled", "cost"),
    [
        ({"pace": Pace(importing=2, device=0)}, False, 10),
        ({"pace": Pace(importing=1, device=3)}, False, 9),
        ({"data_seconds": 20}, False, 20),
        ({"task_tokens": 5e5}, False, 5),
        ({"is_tuned": False}, False, 20),
        ({"params": with_values(PARAMS, {"sample.max_tokens": 5000})}, False, 10),
        ({}, True, 12),
    ],
)
def test_whatever_else_the_run_has_to_do_is_taken_from_training(changes, compiled, cost):
    def training(run, compiled):
        choice = sizer(4e10, run=run, compiled=compiled).for_time(240, 4e10)
        assert 238 < run.seconds(choice.workload, choice.trial) <= 240
        return run.parts(choice.workload, choice.trial)["training"]

    assert training(replace(RUN, **changes), compiled) < training(RUN, False) - 0.95 * cost


def test_a_budget_below_the_fixed_costs_is_refused_with_them():
    untimed = sizer(4e10, widest=0, run=replace(RUN, data_seconds=90))  # a timing would raise
    with pytest.raises(LmkilnError, match=r"over 102 s: start.* data 90 s.*lmkiln run describe"):
        untimed.for_time(60, 4e10)
    with pytest.raises(LmkilnError, match=r"20 s is too short.* compiling 12 s.*more time\.$"):
        sizer(4e10, compiled=True).for_time(20, 4e10)


def test_only_the_data_stages_that_are_stale_are_counted(tmp_path):
    workspace = Workspace.create(tmp_path / "w", "data.tokens=2M")

    def counted(*values):
        workspace.set(*values)
        params = load_params(workspace.root)
        workload = workload_of(params.model, params.train, 300)
        return run_time(params, workspace.root, {"": 2e6}, workload, None)

    new = counted()
    workspace.lmkiln("run", "describe")
    workspace.lmkiln("run", "tasks")
    assert counted("train.seed=1").data_seconds == 0
    assert 0 < counted("tokenizer.vocab_size=400").data_seconds < new.data_seconds
    assert new.task_tokens == 0 and counted("eval.tasks=[hellaswag]").task_tokens is None
    write_lines(workspace.root / "own.jsonl", [{"text": "x" * 400}] * 5)
    assert counted("eval.tasks=[own=own.jsonl]", "eval.limit=3").task_tokens == 300


def test_a_fit_by_flops_gives_way_to_a_wider_model_that_uses_the_machine_better():
    def width(gain):
        fitted = sizer(4e10, gain=gain)
        fitted.rule = lambda parameters: 6 * parameters
        fitted.loss = lambda n, flops: (
            20 * flops**-0.05 + 0.1 * math.log(n / (flops / 39) ** 0.5) ** 2
        )
        return fitted.for_time(140, 4e10).workload.shape.width

    assert (width(gain=0), width(gain=0.7)) == (64, 128)


def test_the_large_end_follows_the_published_rules():
    assert usual_tokens(110e6) == pytest.approx(1.32e9) and usual_tokens(1e9) == pytest.approx(12e9)
    assert [batch_for(tokens, 2048) for tokens in (1.32e9, 8e9)] == [2**19, 2**20]
    values = sizer(1e14).for_depth(12).values
    assert (values["model.width"], values["model.heads"]) == (768, 12)


def test_it_respects_the_data_and_the_memory():
    free = sizer(1e14).for_time(7200, 1e14)
    little = sizer(1e14, data=1e6).for_time(7200, 1e14)
    assert 3.9e6 < little.workload.tokens <= 4e6 and "The data limits" in little.limits[0]
    assert little.workload.shape.width <= 256 < free.workload.shape.width
    tight = sizer(1e14, widest=256).for_time(7200, 1e14)
    assert tight.workload.shape.width == 256 and "does not fit in memory" in tight.limits[0]
    assert tight.workload.tokens > free.workload.tokens
    with pytest.raises(DoesNotFit):
        sizer(1e14, widest=8).for_time(7200, 1e14)


def test_the_command_shows_its_choice_and_writes_it_unless_told_not_to(
    tmp_path, monkeypatch, capsys
):
    create_workspace(root := tmp_path / "w", "fineweb-124m")
    monkeypatch.chdir(root)
    before = (root / "params.yaml").read_text()
    assert main(["size", "--time", "1h30m", "--for", "4090", "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert (root / "params.yaml").read_text() == before and "A prediction for 1 x RTX 4090" in shown
    assert main(["size", "--cost", "3", "--price", "2", "--for", "4090"]) == 0
    params = load_params(root)
    assert re.search(rf"train.tokens +{params.train.tokens} +was 2500000000", shown)
    assert params.model.width == 64 * params.model.layers < 768
    assert main(["size", "--layers", "20", "--for", "h100", "--gpus", "8"]) == 0
    assert load_params(root).model.width == 1280

    capsys.readouterr()
    for flags, said in (
        ("--time 2", "should have a unit"),
        ("--time 5s --for t4", "too short"),
        ("--cost 20", "with a --price"),
        ("--layers 0", "from 1 to 64"),
        ("--layers 64 --for t4", "does not fit"),
    ):
        assert main(["size", *flags.split()]) == 2 and said in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.long
def test_the_run_takes_the_plan_that_sizing_measured(tmp_path):
    workspace = Workspace.create(tmp_path / "w", "data.tokens=20K")
    assert "Measured on this machine" in workspace.lmkiln("size", "--time", "2m")
    assert "Using the trials in .lmkiln/planned.json" in workspace.lmkiln(
        "run", "train", "--verbose"
    )
    assert (
        workspace.read("train/metrics.json")["tokens"] == load_params(workspace.root).train.tokens
    )


def test_the_vocabulary_and_context_are_chosen_unless_the_user_has_set_them(tmp_path, monkeypatch):
    create_workspace(root := tmp_path / "w", "demo")
    monkeypatch.chdir(root)

    def sized(layers):
        assert main(["size", "--layers", str(layers), "--for", "h100"]) == 0
        params = load_params(root)
        assert params.train.batch_tokens % params.model.context == 0
        return params.tokenizer.vocab_size, params.model.context

    assert sized(8) == (4096, 1024), "the demo's text cannot fill a larger vocabulary"
    assert main(["set", "data.source=fineweb", "data.tokens=1B"]) == 0
    assert sized(16) == (32_768, 2048) and sized(4) == (8192, 512)
    assert main(["set", "model.context=256"]) == 0
    assert sized(8) == (16_384, 256)
    text = (root / "params.yaml").read_text()
    (root / "params.yaml").write_text(text.replace("vocab_size: 16384", "vocab_size: 5000"))
    assert sized(16) == (5000, 256)


@pytest.mark.parametrize(
    ("variable", "advice"), [("KAGGLE_KERNEL_RUN_TYPE", "choose the T4"), ("OTHER", "CUDA 12.6")]
)
def test_no_model_is_sized_for_the_cpu_beside_a_gpu_that_torch_cannot_use(
    variable, advice, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv(variable, "Interactive")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(nvidia, "gpus", lambda: [nvidia.Gpu("Tesla P100-PCIE-16GB", "580.1", 60)])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(discovery, "measure", lambda _: pytest.fail("it goes on to the CPU"))
    create_workspace(root := tmp_path / "w", "demo")
    monkeypatch.chdir(root)
    assert main(["size", "--time", "30m"]) == 2
    assert re.search(f"P100.*{advice}.*hardware.device=cpu", capsys.readouterr().err)
    require_usable_gpus("cpu")
