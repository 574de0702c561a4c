"""The CUDA path on a T4, a 4090 and an H100 that compute nothing.

Between them, `lfm2`, `speedrun2` and `gpt2` have every operator, so each GPU takes one or two.
"""

import json
import subprocess
import sys
from functools import cache

import pytest

from tests.null_card import AVAILABLE, CAPABILITIES, NEEDS, build, environment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not AVAILABLE, reason=NEEDS)]

ARCH = {"h100": "lfm2", "4090": "speedrun2", "t4": "gpt2"}
# What shares a process with each GPU's own scenarios. `checks` patches the tuner, so it is last.
ALSO = {
    "h100": ["step_124m lfm2"],
    "4090": ["captures", "criteria", "halved", "adapters_7b qwen2", "tuning", "checks"],
    "t4": [],
}
each_gpu = pytest.mark.parametrize("gpu", ARCH)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a module on a GPU, and returns the JSON that it prints."""
    build(folder := tmp_path_factory.mktemp("null-card"))

    @cache
    def output(gpu, *arguments, count=1):
        command, variables = [sys.executable, "-m", *arguments], environment(folder, gpu, count)
        return json.loads(subprocess.check_output(command, env=variables))

    return output


@pytest.fixture
def result(run):
    def of(gpu, scenario, count=1):
        shared = ["probed", f"candidates {ARCH[gpu]}", f"save_and_load {ARCH[gpu]}", *ALSO[gpu]]
        scenarios = shared if scenario in shared else [scenario]
        found = run(gpu, "tests.null_card.scenarios", *scenarios, count=count)[scenario]
        assert "error" not in found, found["error"]
        return found

    return of


@each_gpu
def test_the_probe_finds_and_measures_the_gpu(gpu, result):
    probe = result(gpu, "probed")
    (device,), (speed,) = probe["machine"]["accelerators"], probe["accelerators"]
    assert (device["type"], device["capability"]) == ("cuda", CAPABILITIES[gpu])
    wanted = ["fp16", "fp32"] if gpu == "t4" else ["bf16", "tf32", "fp32"]
    assert list(speed["matmul_flops"]) == wanted


@each_gpu
def test_every_candidate_takes_replayed_steps(gpu, result):
    raised = dict(result(gpu, f"candidates {ARCH[gpu]}"))
    if gpu != "t4":  # cuDNN asks more of a driver than this one has
        assert "CUDNN_STATUS_NOT_INITIALIZED" in raised.pop("cudnn attention")
        assert {"fp8 precision", "tf32 precision", "triton block", "triton-mlp block"} < set(raised)
        assert ("flex-small attention" in raised) == (gpu == "h100")
    assert {"efficient attention", "triton loss", "torch block"} < set(raised)
    assert {name: error for name, error in raised.items() if error} == {}


@each_gpu
def test_a_run_saves_resumes_and_loads(gpu, result):
    wanted = {"resumed_from_step": 2, "device": "cuda", "graphs": [True, True]}
    assert result(gpu, f"save_and_load {ARCH[gpu]}") == wanted


@pytest.mark.parametrize(
    ("gpu", "arch", "precision", "kernels"),
    [
        ("h100", "lfm2", "bf16", 190),
        ("4090", "speedrun3", "bf16", 320),
        ("t4", "gpt2", "fp16", 220),
    ],
)
def test_a_decoded_token_takes_three_calls_from_the_host(gpu, arch, precision, kernels, result):
    found = result(gpu, f"decoding {arch}")
    assert list(found) == [f"{precision}, replayed", f"{precision}, replayed, compiled"]
    plain, compiled = found.values()
    assert {case["host_calls"] for case in plain + compiled} == {3}
    assert max(case["kernels"] for case in compiled) <= kernels


# At most so many kernels in a micro-batch and in the update, GB at the peak, and modelled ms.
@pytest.mark.parametrize(
    ("gpu", "model", "micro_batch", "update", "gigabytes", "milliseconds"),
    [
        ("h100", "lfm2", 520, 160, 12.5, 185),
        ("h100", "speedrun3", 680, 155, 19.3, 245),
        ("t4", "gpt2", 930, 135, 13.2, None),  # fp16 has compiled blocks, and Muon in fp32
        pytest.param("4090", "modern fp8", 950, 130, 11.0, None, marks=pytest.mark.long),
    ],
)
def test_the_124m_step_keeps_to_its_launches_waits_memory_and_time(
    gpu, model, micro_batch, update, gigabytes, milliseconds, result
):
    step = result(gpu, f"step_124m {model}")
    assert step["plan"]["graphs"] and not step["plan"]["recompute"]
    assert 300 < step["micro_batch"] <= micro_batch
    assert 50 < step["update"] <= update
    assert (step["waits"], step["step_waits"]) == (0, 1)  # the one is for the loss and the norm
    assert step["host_calls"] <= (70 if gpu == "t4" else 40)  # a T4 has more micro-batches
    assert step["validation_calls"] <= 15
    assert step["peak_bytes"] <= gigabytes * 2**30
    tolerance = 0.2 if "fp8" in model else 0.1
    assert step["predicted_bytes"] == pytest.approx(step["peak_bytes"], rel=tolerance)
    if milliseconds:
        assert 110 < step["modelled_kinds"]["matmul"] < step["modelled_ms"] <= milliseconds


def test_a_wait_during_capture_fails_and_the_function_then_runs_plainly(result):
    found = dict(result("4090", "captures"))
    assert found.pop("kernels") == {"refusal": None, "calls": [3, 0]}  # in, the graph, and out
    assert all(each["refusal"].startswith("capture failed") for each in found.values())
    assert found["item"]["calls"][1] == 1 and len(found) == 4


def test_kernels_are_timed_and_replayed_steps_are_checked(result):
    assert result("4090", "checks") == {"lfm2": ["ok", True], "speedrun3": ["ok", True]}


def test_the_tuner_refuses_a_gpu_that_computes_nothing(result):
    assert "forward pass is 100.0% off" in result("4090", "tuning")["refusal"]


def test_two_gpus_step_whole_and_sharded_in_the_predicted_memory(result):
    ranks = result("4090", "two_gpus", count=2)
    for index, (replayed, whole, sharded, reducing_once) in enumerate(ranks):
        assert sharded["peak"] < reducing_once["peak"] < whole["peak"]
        for step in (replayed, whole, sharded, reducing_once):
            assert step["gpu"] == index
            assert step["predicted"] == pytest.approx(step["peak"], rel=0.1)
    assert len(ranks) == 2


@pytest.mark.parametrize(
    ("gpu", "arguments", "count"),
    [
        ("4090", ["1b", "2 pipeline stages + FSDP2", "4-way tensor parallel"], 2),
        pytest.param("h100", ["7b"], 21, marks=pytest.mark.long),
        pytest.param(
            "4090",
            ["compiled", "2 pipeline stages + 2-way tensor parallel"],
            1,
            marks=pytest.mark.long,
        ),
    ],
)
def test_each_rank_of_each_layout_peaks_as_predicted(gpu, arguments, count, run):
    found = run(gpu, "tests.null_card.layouts", *arguments)
    assert len(found) == count
    for layout, stages in found.items():
        assert stages["predicted"] == pytest.approx(stages["peaks"], rel=0.1), layout


@pytest.mark.long
def test_packed_conversations_wait_once_a_micro_batch_to_count_their_targets(result):
    found = result("4090", "packed")
    assert {name: x["waits"] for name, x in found.items()} == {"efficient": 1, "flex-small": 1}
    assert all(step["host_calls"] <= 40 for step in found.values())


@pytest.mark.parametrize(
    "model",
    [
        "qwen2",
        *(pytest.param(x, marks=pytest.mark.long) for x in ("llama tuned_tables", "qwen2 paired")),
    ],
)
def test_a_7b_model_with_adapters_fits_a_4090(model, result):
    found = result("4090", f"adapters_7b {model}")
    assert 12.5 * 2**30 < found["peak"] < 23 * 2**30
    assert found["predicted"] == pytest.approx(found["peak"], rel=0.12)


def test_the_other_losses_are_replayed(result):
    wanted = {name: [True, None, [2, 40]] for name in ("dpo", "grpo", "teacher")}
    assert result("4090", "criteria") == wanted


def test_a_model_that_would_fill_the_gpu_is_used_in_half_precision(result):
    assert result("4090", "halved") == ["torch.bfloat16", "torch.float32", 0]
