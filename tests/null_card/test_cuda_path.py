"""The CUDA path on a T4, a 4090 and an H100 that compute nothing."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import ARCHS
from tests.null_card import AVAILABLE, CAPABILITIES, NEEDS, ON_THE_4090_ALONE, build, environment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not AVAILABLE, reason=NEEDS)]
GPUS = ["4090", "h100", "t4"]
each_gpu = pytest.mark.parametrize("gpu", GPUS)
PAIRS = [(g, a) for g in GPUS for a in ARCHS if g == "4090" or a not in ON_THE_4090_ALONE]
each_gpu_and_arch = pytest.mark.parametrize(("gpu", "arch"), PAIRS)

# At most so many kernels in a micro-batch and in the update, and so many GB at the peak.
BOUNDS = {
    "modern": (380, 130, 12.6),
    "speedrun": (550, 135, 15.8),
    "speedrun2": (680, 135, 19.3),
    "lfm2": (470, 160, 12.0),
    "llama": (450, 155, 12.5),
    "gpt2": (650, 115, 12.6),
    "fp8": (950, 130, 11.0),
}
COMPILED_LAYOUTS = ["4 pipeline stages", "2 pipeline stages + 2-way tensor parallel"]
T4_EXTRA = 280, 20  # fp16 has compiled blocks, dense masks, and Muon's iteration in fp32


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a module on a GPU, and returns the JSON that it prints."""
    build(folder := tmp_path_factory.mktemp("null-card"))

    def output(gpu, *arguments, count=1):
        command, variables = [sys.executable, "-m", *arguments], environment(folder, gpu, count)
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return output


@pytest.fixture(scope="module")
def by_gpu(run):
    with ThreadPoolExecutor(len(GPUS)) as pool:
        found = pool.map(lambda gpu: run(gpu, "tests.null_card.scenarios", "one_gpu"), GPUS)
        return dict(zip(GPUS, found, strict=True))


@pytest.fixture
def result(by_gpu, gpu):
    def of(*keys):
        found = by_gpu[gpu]
        for key in keys:
            found = found[key]
        assert "error" not in found, found["error"]
        return found

    return of


@each_gpu
def test_the_probe_finds_and_measures_the_gpu(gpu, result):
    (device,), (speed,) = (
        result("probe", "machine")["accelerators"],
        result("probe")["accelerators"],
    )
    assert (device["type"], device["capability"]) == ("cuda", CAPABILITIES[gpu])
    wanted = ["fp16", "fp32"] if gpu == "t4" else ["bf16", "tf32", "fp32"]
    assert list(speed["matmul_flops"]) == wanted


@each_gpu_and_arch
def test_every_candidate_takes_replayed_steps(gpu, arch, result):
    raised = dict(result("candidates", arch))
    if gpu != "t4":  # cuDNN asks more of a driver than this one has
        assert "CUDNN_STATUS_NOT_INITIALIZED" in raised.pop("cudnn attention")
        assert {"fp8 precision", "tf32 precision"} < set(raised)
        assert ({"triton block", "triton-mlp block"} < set(raised)) == (arch != "gpt2")
        assert sum(name.startswith("flex") for name in raised) == (arch == "modern")
    assert {"efficient attention", "triton loss", "torch block"} < set(raised)
    assert {name: error for name, error in raised.items() if error} == {}


@pytest.mark.parametrize(("gpu", "arch"), [*PAIRS, ("4090", "fp8")])
def test_the_124m_step_keeps_to_its_launches_waits_and_memory(gpu, arch, result):
    step, (micro_batch, update, gigabytes) = result("step_124m", arch), BOUNDS[arch]
    if gpu == "t4":
        micro_batch, update = micro_batch + T4_EXTRA[0], update + T4_EXTRA[1]
    assert step["plan"]["graphs"] and not step["plan"]["recompute"]
    assert 300 < step["micro_batch"] <= micro_batch
    assert 50 < step["update"] <= update
    assert (step["waits"], step["step_waits"]) == (0, 1)  # the one is for the loss and the norm
    assert step["host_calls"] <= (70 if gpu == "t4" else 40)  # a T4 has more micro-batches
    assert step["validation_calls"] <= 15
    assert step["peak_bytes"] <= gigabytes * 2**30
    assert step["predicted_bytes"] == pytest.approx(
        step["peak_bytes"], rel=0.2 if arch == "fp8" else 0.1
    )


@pytest.mark.parametrize(
    ("gpu", "arch", "most"), [("h100", "lfm2", 220), ("h100", "speedrun2", 280)]
)
def test_the_modelled_step_keeps_to_its_time(gpu, arch, most, result):
    step = result("step_124m", arch)
    assert 144 < step["modelled_kinds"]["matmul"] < step["modelled_ms"] <= most


@pytest.mark.parametrize("gpu", ["4090"])
def test_a_wait_during_capture_fails_and_the_function_then_runs_plainly(gpu, result):
    found = dict(result("captures"))
    assert found.pop("kernels") == {"refusal": None, "calls": [3, 0]}  # in, the graph, and out
    assert all(each["refusal"].startswith("capture failed") for each in found.values())
    assert "not permitted when stream is capturing" in found["item"]["refusal"]
    assert found["item"]["calls"][1] == 1 and len(found) == 4


@each_gpu_and_arch
def test_a_run_saves_resumes_and_loads(gpu, arch, result):
    assert result("save_and_load", arch) == {
        "resumed_from_step": 2,
        "device": "cuda",
        "graphs": [True, True],
    }


@pytest.mark.parametrize("gpu", ["h100"])
def test_the_benchmark_prints_those_figures(gpu, run, result):
    printed = run(gpu, "benchmarks.launches", "lfm2", "--json")
    for key in ("micro_batch", "update", "waits", "host_calls", "modelled_ms"):
        assert printed[key] == result("step_124m", "lfm2")[key]


def test_kernels_are_timed_and_replayed_steps_are_checked(run):
    found = run("4090", "tests.null_card.scenarios", "checks")
    assert found == {"lfm2": ["ok", True], "speedrun2": ["ok", True]}


def test_two_gpus_step_whole_and_sharded_in_the_predicted_memory(run):
    ranks = run("4090", "tests.null_card.scenarios", "two_gpus", count=2)
    for index, (replayed, whole, sharded, reducing_once) in enumerate(ranks):
        assert sharded["peak"] < reducing_once["peak"] < whole["peak"]
        for step in (replayed, whole, sharded, reducing_once):
            assert step["gpu"] == index
            assert step["predicted"] == pytest.approx(step["peak"], rel=0.1)
    assert len(ranks) == 2


@pytest.mark.parametrize(
    ("gpu", "arguments", "count"),
    [
        ("4090", ["1b"], 12),
        pytest.param("h100", ["7b"], 21, marks=pytest.mark.long),
        pytest.param("4090", ["compiled", *COMPILED_LAYOUTS], 2, marks=pytest.mark.long),
    ],
)
def test_each_rank_of_each_layout_peaks_as_predicted(gpu, arguments, count, run):
    found = run(gpu, "tests.null_card.layouts", *arguments)
    assert len(found) == count
    for layout, stages in found.items():
        assert stages["predicted"] == pytest.approx(stages["peaks"], rel=0.1), layout


def test_the_tuner_refuses_a_gpu_that_computes_nothing(run):
    refusal = run("4090", "tests.null_card.scenarios", "tuning")["error"]
    assert "No plan works on cuda: the forward pass is 100.0% off" in refusal


@pytest.mark.long
def test_packed_conversations_wait_once_a_micro_batch_to_count_their_targets(run):
    found = run("4090", "tests.null_card.scenarios", "packed")
    assert {name: step["waits"] for name, step in found.items()} == {
        "efficient": 1,
        "flex-small": 1,
    }
    assert all(step["host_calls"] <= 40 for step in found.values())
