"""Selection on described GPUs, with trials that are computed instead of run."""

import pytest

from lmkiln.errors import LmkilnError
from lmkiln.experiments.forecast import predicted_trial
from lmkiln.hardware.config import HardwareConfig
from lmkiln.hardware.gpus import GPUS
from lmkiln.hardware.machine import AllReduce, Device
from lmkiln.model.config import ModelConfig
from lmkiln.pipeline.recipe.params import validate
from lmkiln.pipeline.workspace.template import template_folder
from lmkiln.pipeline.workspace.yaml_files import read_yaml
from lmkiln.training.config import TrainConfig
from lmkiln.tuning.estimate import predict_memory
from lmkiln.tuning.options import options_for
from lmkiln.tuning.search import DoesNotFit, Search
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.workload import workload_of

MODEL = ModelConfig(layers=12, heads=6, width=768, context=1024)
LONG = workload_of(MODEL, TrainConfig(tokens=10**10, batch_tokens=2**19), 50_257)
RTX = GPUS["4090"].machine()
MAC = RTX.model_copy(
    update={
        "triton": None,
        "accelerators": [Device(type="mps", name="M2", memory_bytes=2**34, native_bf16=True)],
    }
)


def search(
    machine=RTX, fault=lambda plan: None, workload=LONG, all_reduce=None, flops=None, **pins
):
    def run(plan):
        if verdict := fault(plan):
            return Trial(plan=plan, verdict=verdict, reason="injected", seconds=10.0)
        speed = 1e5 * plan.processes * plan.micro_batch / (plan.micro_batch + 0.2)
        speed *= (0.2 if plan.precision in ("fp32", "tf32") else 1) * (1.5 if plan.compile else 1)
        speed *= (0.5 if plan.attention == "math" else 1) * (0.75 if plan.recompute else 1)
        return Trial(plan=plan, verdict="ok", tokens_per_second=speed, seconds=10.0)

    pins = HardwareConfig(**pins)
    budget = None if pins.tune_seconds == "auto" else pins.tune_seconds
    return Search(workload, options_for(workload, pins, machine, all_reduce, flops), run, budget)


@pytest.mark.parametrize("name", GPUS)
def test_each_gpu_gets_a_plan_that_suits_and_fits_it(name):
    plan = search(GPUS[name].machine()).choose()
    wanted = ("fp16", "efficient") if name == "t4" else ("bf16", "flash")
    assert (plan.precision, plan.attention) == wanted
    assert (plan.loss, plan.compile, plan.recompute) == ("triton", True, False)
    assert plan.micro_batch == 8  # the smallest within 3% of the best that was seen
    assert predict_memory(LONG, plan) < GPUS[name].memory_mib * 2**20


@pytest.mark.parametrize(
    ("onednn", "chosen"), [(2.0, "onednn"), (0.5, "default"), (None, "default")]
)
def test_onednn_is_taken_only_if_its_trial_is_right_and_faster(onednn, chosen):
    def run(plan):
        speed = onednn if plan.matmul == "onednn" else 1.0
        return Trial(plan=plan, verdict="ok" if speed else "wrong", tokens_per_second=speed)

    small = workload_of(ModelConfig(), TrainConfig(), 300)
    pins, libraries = HardwareConfig(device="cpu", precision="fp32"), ["onednn", "default"]
    options = options_for(small, pins, RTX, matmul_libraries=libraries)
    assert Search(small, options, run, 100).choose().matmul == chosen


def test_onednn_cannot_be_pinned_on_a_gpu():
    with pytest.raises(LmkilnError, match=r"hardware\.matmul"):
        search(matmul="onednn")


def test_eight_gpus_are_all_used_and_a_mac_needs_no_triton():
    assert search(GPUS["h100"].machine(8)).choose().processes == 8
    plan = search(MAC).choose()
    assert (plan.device, plan.precision, plan.loss) == ("mps", "bf16", "torch")


@pytest.mark.parametrize(("native", "wanted"), [(True, "bf16"), (False, "fp32")])
def test_a_cpu_with_time_for_one_trial_spends_it_on_its_fastest_precision(native, wanted):
    cpu = RTX.cpu.model_copy(update={"native_bf16": native})
    machine = RTX.model_copy(update={"accelerators": [], "cpu": cpu})
    assert search(machine, tune_seconds=0).choose().precision == wanted


def test_memory_shrinks_the_micro_batch_then_recomputes_then_gives_up():
    plan = search(fault=lambda p: p.micro_batch > 6 and "out of memory").choose()
    assert (plan.micro_batch, plan.recompute) == (4, False)
    plan = search(
        fault=lambda p: (p.micro_batch > 1 or not p.recompute) and "out of memory"
    ).choose()
    assert (plan.micro_batch, plan.recompute) == (1, True)
    with pytest.raises(DoesNotFit, match=r"lower model\.width"):
        search(fault=lambda p: "out of memory").choose()
    with pytest.raises(DoesNotFit, match=r"set hardware\.micro_batch to auto"):
        search(fault=lambda p: "out of memory", micro_batch=64).choose()


def test_several_gpus_shard_a_model_only_when_it_does_not_fit():
    billion = ModelConfig(layers=24, heads=16, width=2048, context=1024)
    large = workload_of(billion, TrainConfig(tokens=10**10, batch_tokens=2**19), 50_257)
    gpus = GPUS["4070tisuper"].machine(4)
    assert not search(gpus).choose().shard

    def fault(plan):
        return predict_memory(large, plan) > 14 * 2**30 and "out of memory"

    plan = search(gpus, fault, large).choose()
    assert (plan.shard, plan.processes) == (True, 4)
    assert plan.reduce_once
    assert not search(gpus, lambda p: p.reduce_once and "out of memory", large).choose().reduce_once
    assert search(gpus, lambda p: not p.shard and "out of memory").choose().shard


def test_the_first_trial_is_predicted_to_fit_the_bound():
    tuner = search(memory_gb=5)
    tuner.choose()
    first = next(iter(tuner.trials))
    doubled = first.but(micro_batch=2 * first.micro_batch)
    assert predict_memory(LONG, first) <= 5 * 2**30 < predict_memory(LONG, doubled)


def test_a_kernel_that_fails_gives_way_to_smaller_tiles_with_the_reason_kept():
    def fault(plan):
        return plan.attention not in ("flex-small", "math") and "failed"

    tuner = search(GPUS["h100"].machine(), fault)
    assert tuner.choose().attention == "flex-small"
    flex = [trial for plan, trial in tuner.trials.items() if plan.attention == "flex"]
    assert flex and all((t.verdict, t.reason) == ("failed", "injected") for t in flex)
    assert options_for(LONG, HardwareConfig(), RTX).attention[-3:] == ["flex-small", "flex", "math"]


@pytest.mark.parametrize("verdict", ["wrong", "failed", "hung"])
def test_a_bad_fast_path_is_dropped_unless_it_is_pinned(verdict):
    def fault(plan):
        return (plan.precision == "bf16" or plan.compile) and verdict

    plan = search(fault=fault).choose()
    assert (plan.precision, plan.attention, plan.compile) == ("tf32", "efficient", False)
    with pytest.raises(LmkilnError, match="No plan works on cuda: injected"):
        search(fault=fault, precision="bf16").choose()


def test_a_short_run_gets_few_trials_and_no_compilation():
    tuner = search(workload=LONG.model_copy(update={"steps": 20}), flops={"bf16": 2e14})
    assert not tuner.choose().compile
    assert sum(trial.seconds for trial in tuner.trials.values()) == 20
    reasons = " ".join(trial.reason for trial in tuner.trials.values())
    assert "budget is spent" in reasons and "would not repay" in reasons


def tried(tuner):
    return [plan for plan, trial in tuner.trials.items() if trial.verdict != "skipped"]


@pytest.mark.parametrize("flops", [None, {"bf16": 1.6e14, "tf32": 8e13, "fp32": 5e13}])
def test_a_long_run_spends_every_trial_compiled_in_bf16_on_all_gpus(flops):
    tuner = search(GPUS["4090"].machine(8), flops=flops)
    tuner.choose()
    assert {(p.compile, p.precision, p.processes) for p in tried(tuner)} == {(True, "bf16", 8)}
    assert len({plan.attention for plan in tried(tuner)}) == 7


def test_fallbacks_are_tried_last_where_their_matmuls_could_win():
    tuner = search(GPUS["h100"].machine(2), flops={"bf16": 8e14, "tf32": 4e14, "fp32": 5e13})
    tuner.choose()
    assert [(p.precision, p.processes) for p in tried(tuner)[-3:]] == [
        ("bf16", 2),
        ("tf32", 2),
        ("bf16", 1),
    ]


def test_one_gpu_is_the_fallback_when_nothing_works_on_all():
    plan = search(GPUS["t4"].machine(2), lambda p: p.processes > 1 and "hung").choose()
    assert (plan.processes, plan.precision, plan.compile) == (1, "fp16", True)


def test_fp8_is_taken_only_when_it_is_pinned():
    tuner = search(GPUS["h100"].machine())
    tuner.choose()
    assert "fp8" not in {plan.precision for plan in tuner.trials}
    assert search(precision="fp8").choose().precision == "fp8"


def test_without_a_compiler_auto_runs_eagerly():
    plan = search(RTX.model_copy(update={"compiler": None})).choose()
    assert (plan.compile, plan.loss) == (False, "torch")


@pytest.mark.parametrize(
    ("machine", "pins", "cause"),
    [
        (GPUS["t4"].machine(), {"precision": "bf16"}, "T4. It has no bf16"),
        (GPUS["t4"].machine(), {"attention": "flash"}, "It has efficient, math"),
        (RTX.model_copy(update={"compiler": None}), {"compile": True}, "apt install g"),
        (GPUS["t4"].machine(), {"precision": "tf32"}, "capability 8.0 or later"),
        (GPUS["a100"].machine(), {"precision": "fp8"}, "capability 8.9 or later"),
        (RTX, {"precision": "tf32", "attention": "flash"}, "cannot run in hardware.precision tf32"),
        (RTX, {"device": "mps"}, "this machine has none"),
        (RTX, {"processes": 2}, "this machine has 1"),
        (RTX, {"precision": "fp32", "attention": "flash"}, "cannot run in hardware.precision fp32"),
        (MAC, {"loss": "triton"}, "needs a CUDA or ROCm GPU"),
    ],
)
def test_an_impossible_pin_is_refused_before_any_trial(machine, pins, cause):
    with pytest.raises(LmkilnError, match=cause):
        search(machine, **pins)


def test_the_all_reduce_check_decides_how_gpus_talk():
    pair = GPUS["4090"].machine(2)
    retried = AllReduce(peer_to_peer=False, bytes_per_second=1e9)
    assert not search(pair, all_reduce=retried).choose().peer_to_peer
    with pytest.raises(LmkilnError, match=r"wrong sum.*hardware\.processes=1"):
        search(pair, all_reduce=AllReduce(failures=["wrong sum"]))
    assert search(pair, all_reduce=AllReduce(), processes=1).choose().processes == 1


@pytest.mark.parametrize("gpu", ["4090", "4070tisuper"])
@pytest.mark.parametrize("name", ["speedrun", "speedrun2"])
def test_the_speedrun_presets_are_predicted_to_fit_24_and_16_gb(gpu, name):
    params = validate(read_yaml(template_folder() / f"presets/{name}-124m.yaml"), "the preset")
    workload = workload_of(params.model, params.train, 50_257)
    plan = predicted_trial(workload, HardwareConfig(), GPUS[gpu], 1).plan
    assert not plan.recompute and plan.attention == "flex-small"
