"""Selection on described GPUs, with trials that are computed instead of run."""

import pytest

from lmkiln.errors import LmkilnError
from lmkiln.experiments.forecast import predicted_range
from lmkiln.hardware.gpus import GPUS
from lmkiln.hardware.machine import AllReduce, Device
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.model.config import ModelConfig
from lmkiln.recipe.params import validate
from lmkiln.training.config import TrainConfig
from lmkiln.tuning.estimate import predict_memory
from lmkiln.tuning.options import options_for
from lmkiln.tuning.search import DoesNotFit, Search
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.workload import workload_of
from lmkiln.workspace.template import template_folder
from lmkiln.workspace.yaml_files import read_yaml

MODEL = ModelConfig(arch="modern", layers=12, heads=6, width=768, context=1024)
LONG = workload_of(MODEL, TrainConfig(tokens=10**10, batch_tokens=2**19), 50_257)
RTX = GPUS["4090"].machine()
MAC = RTX.model_copy(
    update={
        "triton": None,
        "accelerators": [Device(type="mps", name="M2", memory_bytes=2**34, native_bf16=True)],
    }
)


def search(
    machine=RTX,
    fault=lambda plan: None,
    workload=LONG,
    all_reduce=None,
    flops=None,
    times=None,
    **pins,
):
    """With `times`, kernels are timed alone: each takes 1 ms, or what that gives, or is wrong."""

    def try_kernels(cases):
        found = ((case, times.get(getattr(case.plan, case.operation), 1.0)) for case in cases)
        return [case.trial("right" if ms else "wrong", milliseconds=ms) for case, ms in found]

    def run(plan):
        if verdict := fault(plan):
            return Trial(plan=plan, verdict=verdict, reason="injected", seconds=10.0)
        speed = 1e5 * plan.processes * plan.micro_batch / (plan.micro_batch + 0.2)
        speed *= (0.2 if plan.precision in ("fp32", "tf32") else 1) * (1.5 if plan.compile else 1)
        speed *= (0.5 if plan.attention == "math" else 1) * (0.75 if plan.recompute else 1)
        return Trial(plan=plan, verdict="ok", tokens_per_second=speed, seconds=10.0)

    pins = HardwareConfig(**pins)
    budget = None if pins.tune_seconds == "auto" else pins.tune_seconds
    options = options_for(workload, pins, machine, all_reduce, flops)
    return Search(workload, options, run, budget, None if times is None else try_kernels)


@pytest.mark.parametrize("name", GPUS)
def test_each_gpu_gets_a_plan_that_suits_and_fits_it(name):
    plan = search(GPUS[name].machine()).choose()
    wanted = ("bf16", "cudnn" if name == "h100" else "flash", "triton-mlp", 32)
    wanted = ("fp16", "efficient", "torch", 16) if name == "t4" else wanted
    assert (plan.precision, plan.attention, plan.block, plan.micro_batch) == wanted
    assert (plan.loss, plan.compile, plan.graphs, plan.recompute) == ("triton", True, True, False)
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
    billion = ModelConfig(arch="modern", layers=24, heads=16, width=2048, context=1024)
    large = workload_of(billion, TrainConfig(tokens=10**10, batch_tokens=2**19), 50_257)
    gpus = GPUS["4070tisuper"].machine(4)
    assert not search(gpus).choose().shard

    def fault(plan):
        return predict_memory(large, plan) > 14 * 2**30 and "out of memory"

    assert search(gpus, fault, large).choose().divides_model
    plan = search(gpus, fault, large, pipeline_parallel=1, tensor_parallel=1).choose()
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
    flash = [trial for plan, trial in tuner.trials.items() if plan.attention == "flash"]
    assert flash and all((t.verdict, t.reason) == ("failed", "injected") for t in flash)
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
    assert len(tried(tuner)) == 1
    assert "would not repay" in " ".join(trial.reason for trial in tuner.trials.values())


def test_one_gpu_times_its_kernels_alone_and_then_takes_one_whole_step():
    tuner = search(GPUS["h100"].machine(), times={"cudnn": None, "efficient": 0.5, "triton": 0.9})
    plan = tuner.choose()
    assert (plan.attention, plan.block, tried(tuner)) == ("efficient", "triton", [plan])
    assert {x.kernel: x.verdict for x in tuner.kernels if x.operation == "attention"} == {
        "cudnn": "wrong",
        **dict.fromkeys(("flash", "efficient", "varlen"), "right"),
    }


def test_kernels_that_are_slow_to_build_are_timed_only_in_a_budget_of_the_users_own():
    patient = search(times={"flex": 0.5, "torch": 0.5}, tune_seconds=600)
    plan = patient.choose()
    assert (plan.attention, plan.block, plan.compile) == ("flex", "torch", True)


def test_a_very_short_run_builds_nothing_until_a_step_fails_or_proves_slow():
    short, fast = LONG.model_copy(update={"steps": 2}), {"bf16": 7e14}
    tuner = search(workload=short, flops=fast, times={})
    plan = tuner.choose()
    assert (plan.block, plan.compile, plan.graphs, tuner.kernels) == ("torch", False, True, [])

    failing = search(
        RTX, lambda p: p.attention == "flash" and "failed", short, None, fast, {"flash": None}
    )
    assert failing.choose().attention == "cudnn" and len(tried(failing)) == 2

    slow = search(workload=LONG.model_copy(update={"steps": 20}), flops={"bf16": 1e16})
    slow.choose()
    assert [plan.block for plan in tried(slow)] == ["torch", "triton-mlp"]


def test_graphs_give_way_before_kernels_and_are_never_used_with_a_divided_model():
    tuner = search(fault=lambda plan: plan.graphs and "failed")
    assert tried(tuner) == [] and tuner.choose() == tried(tuner)[0].but(graphs=False)
    assert len(tried(tuner)) == 3  # uncompiled, too
    with pytest.raises(LmkilnError, match="No plan works on cuda: injected"):
        search(fault=lambda plan: plan.graphs and "failed", graphs=True).choose()
    pair = GPUS["4090"].machine(2)
    for pins in ({"shard": True}, {"pipeline_parallel": 2}, {"tensor_parallel": 2}):
        assert not search(pair, **pins).choose().graphs
        with pytest.raises(LmkilnError, match=r"hardware\.graphs is true"):
            search(pair, graphs=True, **pins)


def tried(tuner):
    return [plan for plan, trial in tuner.trials.items() if trial.verdict != "skipped"]


@pytest.mark.parametrize("flops", [None, {"bf16": 1.6e14, "tf32": 8e13, "fp32": 5e13}])
def test_a_long_run_spends_every_trial_compiled_in_bf16_on_all_gpus(flops):
    tuner = search(GPUS["4090"].machine(8), flops=flops)
    tuner.choose()
    assert {(p.compile, p.precision, p.processes) for p in tried(tuner)} == {(True, "bf16", 8)}
    assert [plan.graphs for plan in tried(tuner) if not plan.divides_model] == [True, False]


def test_fallbacks_are_tried_last_where_their_matmuls_could_win():
    tuner = search(GPUS["h100"].machine(2), flops={"bf16": 8e14, "tf32": 4e14, "fp32": 5e13})
    tuner.choose()
    assert [(p.precision, p.processes) for p in tried(tuner)[-2:]] == [("bf16", 2), ("bf16", 1)]
    tuner = search(GPUS["t4"].machine(), flops={"fp16": 1e14, "fp32": 2e14})  # no tensor cores
    tuner.choose()
    assert [plan.precision for plan in tried(tuner)] == ["fp16", "fp32"]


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
        (GPUS["t4"].machine(), {"precision": "bf16"}, "hardware.precision"),
        (GPUS["t4"].machine(), {"attention": "flash"}, "hardware.attention"),
        (RTX.model_copy(update={"compiler": None}), {"compile": True}, "hardware.compile"),
        (GPUS["t4"].machine(), {"precision": "tf32"}, "hardware.precision"),
        (GPUS["a100"].machine(), {"precision": "fp8"}, "hardware.precision"),
        (
            RTX,
            {"precision": "tf32", "attention": "flash"},
            "hardware.attention.*hardware.precision",
        ),
        (RTX, {"device": "mps"}, "hardware.device"),
        (RTX, {"processes": 2}, "hardware.processes"),
        (MAC, {"graphs": True}, "hardware.graphs"),
        (MAC, {"block": "triton"}, "hardware.block"),
        (RTX, {"precision": "fp16", "block": "triton"}, "hardware.block.*hardware.precision"),
        (MAC, {"loss": "triton"}, "hardware.loss"),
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
def test_the_speedrun_preset_is_predicted_to_fit_24_and_16_gb(gpu):
    params = validate(read_yaml(template_folder() / "presets/speedrun-124m.yaml"), "the preset")
    workload = workload_of(params.model, params.train, 50_257)
    plan = predicted_range(workload, HardwareConfig(), GPUS[gpu], 1)[0].plan
    assert not plan.recompute and plan.attention == "flex-small"
