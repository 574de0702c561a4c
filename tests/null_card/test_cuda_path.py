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

# At most so many launches in a micro-batch and in the update, and so many GB at the peak.
BOUNDS = {
    "modern": (400, 130, 9.3),
    "speedrun": (550, 130, 11.9),
    "speedrun2": (1050, 130, 15.4),
    "lfm2": (530, 155, 9.1),
    "llama": (450, 150, 8.7),
    "gpt2": (650, 115, 7.5),
    "fp8": (430, 130, 9.9),
}
COMPILED_LAYOUTS = ["4 pipeline stages", "2 pipeline stages + 2-way tensor parallel"]
T4_EXTRA = 45, 20  # fp16 needs scaling, dense masks, and Muon's iteration in fp32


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
def test_every_candidate_takes_a_step(gpu, arch, result):
    raised = dict(result("candidates", arch))
    if gpu != "t4":  # cuDNN asks more of a driver than this one has
        assert "CUDNN_STATUS_NOT_INITIALIZED" in raised.pop("cudnn attention")
        assert {"fp8 precision", "tf32 precision"} < set(raised)
        assert sum(name.startswith("flex") for name in raised) == (arch == "modern")
    assert {"efficient attention", "triton loss"} < set(raised)
    assert {name: error for name, error in raised.items() if error} == {}


@pytest.mark.parametrize(("gpu", "arch"), [*PAIRS, ("4090", "fp8")])
def test_the_compiled_124m_step_keeps_to_its_launches_waits_and_memory(gpu, arch, result):
    step, (micro_batch, update, gigabytes) = result("compiled_step", arch), BOUNDS[arch]
    if gpu == "t4":
        micro_batch, update = micro_batch + T4_EXTRA[0], update + T4_EXTRA[1]
    assert step["plan"]["compile"]
    assert step["plan"]["recompute"] == ((gpu, arch) == ("t4", "speedrun2"))
    micro_batch += 320 * step["plan"]["recompute"]
    assert 300 < step["micro_batch"] <= micro_batch
    assert 50 < step["update"] <= update
    assert (step["waits"], step["step_waits"]) == (0, 1)  # the one is for the loss and the norm
    assert step["peak"] <= gigabytes * 2**30
    assert step["predicted"] == pytest.approx(step["peak"], rel=0.1)
    if arch == "modern":
        assert step["validation"] < step["micro_batch"] / 2  # uncompiled, it would be as many


@each_gpu_and_arch
def test_a_run_saves_resumes_and_loads(gpu, arch, result):
    assert result("save_and_load", arch) == {"resumed_from_step": 2, "device": "cuda"}


@pytest.mark.parametrize("gpu", ["4090"])
def test_the_benchmark_prints_those_counts(gpu, run, result):
    step = result("compiled_step", "modern")
    wanted = {key: step[key] for key in ("micro_batch", "update", "waits")}
    assert run(gpu, "benchmarks.launches", "modern", "--json") == wanted


def test_two_gpus_step_whole_and_sharded_in_the_predicted_memory(run):
    ranks = run("4090", "tests.null_card.scenarios", "two_gpus", count=2)
    for index, (whole, sharded, reducing_once) in enumerate(ranks):
        assert sharded["peak"] < reducing_once["peak"] < whole["peak"]
        for step in (whole, sharded, reducing_once):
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
