"""The choice of a layout: on described GPUs with computed trials, and once with real ones."""

import json

import pytest

from lmkiln.errors import LmkilnError
from lmkiln.hardware.gpus import GPUS
from lmkiln.hardware.machine import Link
from lmkiln.hardware.plan import HardwareConfig, Plan
from lmkiln.model.config import ModelConfig
from lmkiln.training.config import TrainConfig
from lmkiln.tuning.estimate import predict_memory, predict_traffic
from lmkiln.tuning.layouts import (
    most_processes,
    multi_node_plans,
    predict_layouts,
    why_first,
    with_fewer_layers,
)
from lmkiln.tuning.options import options_for
from lmkiln.tuning.search import Search, first_guesses
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.tune import read_tuning, tune
from lmkiln.tuning.workload import workload_of

FAST = Link(bytes_per_second=2e11, latency_seconds=5e-6)
SLOW = Link(bytes_per_second=1e9, latency_seconds=5e-5)
CRAWLING = Link(bytes_per_second=1e7, latency_seconds=5e-4)


def workload(arch="modern", layers=24, width=2048, heads=16, optimizer="muon"):
    model = ModelConfig(arch=arch, layers=layers, heads=heads, width=width, context=1024)
    train = TrainConfig(tokens=10**10, batch_tokens=2**16, optimizer=optimizer)
    return workload_of(model, train, 50_257)


SMALL, LARGE, TOO_LARGE = workload(layers=12, width=768, heads=6), workload(), workload(layers=64)


def options(work, link, cards=4, **pins):
    gpu = GPUS["4090"]
    return options_for(
        work, HardwareConfig(**pins), gpu.machine(cards), None, gpu.peak_flops, link=link
    )


def layouts(work, link, **pins):
    chosen = options(work, link, **pins)
    return predict_layouts(next(first_guesses(work, chosen)), work, chosen)


def search(work, link, speed, **pins):
    def run(plan):
        found = speed(plan)
        verdict = found if isinstance(found, str) else "ok"
        return Trial(
            plan=plan, verdict=verdict, tokens_per_second=found if verdict == "ok" else None
        )

    return Search(work, options(work, link, **pins), run, 100)


def test_a_slow_link_moves_a_model_that_does_not_fit_from_fsdp2_to_a_pipeline():
    fast, slow = (layouts(LARGE, link, memory_gb=16, tensor_parallel=1) for link in (FAST, SLOW))
    assert fast[0].plan.shard and fast[0].plan.pipeline_parallel == 1
    assert slow[0].plan.pipeline_parallel > 1 and "does not fit one device" in why_first(slow)
    sent = {x.layout: x.bytes_sent for x in slow}
    assert sent["4 pipeline stages"] < sent["FSDP2"] / 5


def test_a_layer_too_wide_for_one_card_is_split():
    wide = workload(layers=2, width=12_288, heads=96, optimizer="adamw")
    assert layouts(wide, FAST, cards=8)[0].plan.tensor_parallel > 1


def test_a_model_that_fits_is_tried_in_no_other_layout():
    tuner = search(SMALL, FAST, lambda plan: 1e5)
    assert tuner.choose().layout == "data parallel"
    assert {plan.layout for plan in tuner.trials} == {"data parallel"}


@pytest.mark.parametrize(("gain", "is_plain"), [(0.9, True), (1.02, True), (1.2, False)])
def test_plain_data_parallelism_wins_unless_it_is_measured_slower(gain, is_plain):
    assert layouts(SMALL, CRAWLING)[0].plan.pipeline_parallel > 1
    tuner = search(SMALL, CRAWLING, lambda x: 1e3 * x.processes * (gain if x.divides_model else 1))
    assert tuner.choose().divides_model != is_plain
    assert not next(iter(tuner.trials)).divides_model and any(x.divides_model for x in tuner.trials)


def test_trials_overrule_the_prediction_and_a_failed_layout_gives_way():
    first, second, *_ = layouts(TOO_LARGE, FAST, cards=8)

    def chosen(speed):
        return search(TOO_LARGE, FAST, speed, cards=8, processes=8).choose().layout

    assert chosen(lambda plan: 1e3) == first.layout
    assert chosen(lambda plan: 2e3 if plan.layout == second.layout else 1e3) == second.layout
    assert chosen(lambda plan: "hung" if plan.layout == first.layout else 1e3) == second.layout


def test_each_layout_that_is_left_out_has_its_reason():
    found = layouts(workload("speedrun", 12, 768, 6), FAST, memory_gb=40)
    assert {x.left_out for x in found if x.plan is None} == {
        "speedrun has tables that every layer reads, which would cross the stages",
        "model.heads (6) does not divide by 4",
    }
    plain = next(x for x in layouts(TOO_LARGE, FAST) if x.layout == "data parallel")
    assert plain.left_out.startswith("it needs about") and plain.memory_bytes > 24 * 2**30


@pytest.mark.parametrize(
    ("pins", "cause"),
    [
        ({"tensor_parallel": 4}, r"tensor_parallel is 4, but model\.heads \(6\)"),
        ({"tensor_parallel": 2, "loss": "triton"}, "hardware.loss"),
        ({"pipeline_parallel": 3, "processes": 4}, r"does not divide hardware\.processes \(4\)"),
        ({"pipeline_parallel": 4, "tensor_parallel": 2}, "hardware.pipeline_parallel"),
        ({"pipeline_parallel": 4, "shard": True}, "hardware.shard"),
    ],
)
def test_an_impossible_layout_is_refused_before_any_trial(pins, cause):
    with pytest.raises(LmkilnError, match=cause):
        options(SMALL, FAST, **pins)


def test_pins_combine_and_take_as_many_gpus_as_they_can():
    plan = layouts(SMALL, FAST, cards=7, pipeline_parallel=3, shard=True)[0].plan
    assert (plan.processes, plan.pipeline_parallel, plan.data_parallel) == (6, 3, 2)
    assert layouts(SMALL, FAST, tensor_parallel=2)[0].plan.loss == "torch"


def test_traffic_is_what_a_hand_count_gives():
    model = ModelConfig(arch="modern", layers=4, heads=4, width=64, context=32)
    work = workload_of(model, TrainConfig(batch_tokens=256, optimizer="adamw"), 512)
    stream, weights = 4 * 256 * 64, 4 * work.shape.parameters

    def sent(**layout):
        plan = Plan(device="cuda", processes=2, micro_batch=2, **layout)
        return [stage.total.n_bytes for stage in predict_traffic(work, plan)]

    assert sent() == [weights]
    assert sent(pipeline_parallel=2) == [stream, stream]
    assert sent(shard=True, reduce_once=True) == [weights]
    assert sent(tensor_parallel=2) == [(4 * 4 + 2) * stream + 2 * 12 * 256]


def test_nodes_that_cannot_hold_a_model_alone_list_only_layouts_that_divide_it():
    pins, share = HardwareConfig(), with_fewer_layers(TOO_LARGE, 4)
    own = next(first_guesses(share, one := options(share, FAST, cards=1)))
    trial = Trial(plan=own, verdict="ok", tokens_per_second=2e4)
    offers = multi_node_plans(TOO_LARGE, pins, one, 4, share, trial)
    sent = {offer.plan.layout: offer.bytes_sent for offer in offers}
    assert "data parallel" not in sent and min(sent, key=sent.get) == "4 pipeline stages"
    for offer in offers:
        assert offer.plan.processes == 1
        assert predict_memory(TOO_LARGE, offer.plan.but(processes=4)) < 23 * 2**30


@pytest.mark.slow
def test_a_pinned_mesh_is_checked_timed_and_recorded(here, tmp_path):
    model = ModelConfig(arch="lfm2", layers=4, heads=4, width=64, context=64)
    work = workload_of(model, TrainConfig(tokens=2**14, batch_tokens=512), 300)
    pins = HardwareConfig(
        device="cpu", precision="fp32", tensor_parallel=2, pipeline_parallel=2, tune_seconds=0
    )
    (tuning := tune(work, pins, here)).write(path := tmp_path / "plan.json")
    stored, trial = json.loads(path.read_text()), tuning.chosen_trial()
    assert (stored["processes"], stored["tensor_parallel"], stored["pipeline_parallel"]) == (
        4,
        2,
        2,
    )
    assert 0 < trial.error < 1e-4 and read_tuning(path) == tuning
    assert trial.memory_bytes == pytest.approx(stored["layouts"][0]["memory_bytes"], rel=0.25)
    assert here.links["cpu"].bytes_per_second > 0 < here.links["cpu"].latency_seconds


@pytest.mark.parametrize(
    ("sequences", "pins", "nodes", "wanted"),
    [
        (8, {}, 1, (1, 8)),
        (8, {}, 3, (3, 2)),
        (2, {}, 4, (2, 1)),
        (1, {"pipeline_parallel": 2, "tensor_parallel": 2}, 2, (2, 2)),
        (2, {"pipeline_parallel": 2}, 3, (2, 2)),  # three nodes would each be a whole pipeline
    ],
)
def test_a_small_step_limits_the_nodes_and_their_processes(sequences, pins, nodes, wanted):
    assert most_processes(sequences, HardwareConfig(**pins), nodes) == wanted
