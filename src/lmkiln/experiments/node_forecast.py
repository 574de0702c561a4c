"""The speed of several nodes, predicted from that of one. Their link is assumed."""

import math
from collections.abc import Sequence

from lmkiln.errors import LmkilnError
from lmkiln.experiments import forecast
from lmkiln.hardware.gpus import Gpu
from lmkiln.hardware.machine import Link
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.training.job import MultiNodePlan
from lmkiln.tuning.estimate import predict_memory, predict_traffic
from lmkiln.tuning.layouts import multi_node_plans, stages_across, with_fewer_layers, within_node
from lmkiln.tuning.search import DoesNotFit
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.tune import Tuning, no_layout_fits
from lmkiln.tuning.workload import Workload

Speeds = tuple[Trial, Trial]  # the slowest and the fastest that are expected
SLOW_LINK = Link(bytes_per_second=10e9 / 8, latency_seconds=1e-4)
FAST_LINK = Link(bytes_per_second=100e9 / 8, latency_seconds=2e-5)
LINK_NOTE = "The link between the nodes is assumed to carry 10 to 100 Gbit/s. The run measures it."


def measured_speeds(workload: Workload, tuning: Tuning, nodes: int) -> Speeds:
    """Return the speeds of that many nodes like the one that was tuned."""
    trial = tuning.chosen_trial()
    if nodes == 1:
        return trial, trial
    offers = tuning.spreads or [_data_parallel(workload, trial, nodes)]
    slow, fast = (_over(x, workload, offers, trial, nodes) for x in (SLOW_LINK, FAST_LINK))
    return slow, fast


def predicted_speeds(
    workload: Workload, pins: HardwareConfig, gpu: Gpu, gpus: int, nodes: int
) -> Speeds:
    """Return the speeds of that many nodes with `gpus` each, choosing layouts as the tuner does."""
    if nodes == 1:
        return forecast.predicted_range(workload, pins, gpu, gpus)
    own_pins = within_node(pins, nodes)
    tried = with_fewer_layers(workload, stages_across(pins, nodes))
    try:
        ends = forecast.predicted_range(tried, own_pins, gpu, gpus)
    except DoesNotFit:
        tried = with_fewer_layers(workload, nodes)
        ends = forecast.predicted_range(tried, own_pins, gpu, gpus)
    options = forecast.gpu_options(tried, own_pins, gpu, gpus)

    def over(link: Link, trial: Trial) -> Trial:
        if not (offers := multi_node_plans(workload, pins, options, nodes, tried, trial)):
            raise DoesNotFit(no_layout_fits(nodes))
        return _over(link, workload, offers, trial, nodes)

    return over(SLOW_LINK, ends[0]), over(FAST_LINK, ends[1])


def middle(speeds: Speeds) -> Trial:
    """Return the slower end's plan, at the geometric mean of the two speeds."""
    (slow, fast), means = speeds, dict[str, float]()
    if slow == fast:
        return slow
    for key in ("tokens_per_second", "val_tokens_per_second"):
        means[key] = math.sqrt(getattr(slow, key) * getattr(fast, key))
    return slow.but(**means)


def _data_parallel(workload: Workload, trial: Trial, nodes: int) -> MultiNodePlan:
    """Predict a run in which every node keeps the plan of its trial."""
    assert trial.tokens_per_second
    plan = trial.plan.but(processes=nodes * trial.plan.processes)
    if plan.data_parallel > workload.sequences:
        raise LmkilnError(
            f"A step has {workload.sequences} sequences, too few for {plan.processes} processes. "
            "Lower NNODES or hardware.processes, or raise train.batch_tokens."
        )
    sent = max((x.data for x in predict_traffic(workload, plan)), key=lambda x: x.n_bytes)
    seconds = workload.batch_tokens / trial.tokens_per_second / nodes
    return MultiNodePlan(
        plan=trial.plan, seconds=seconds, bytes_sent=sent.n_bytes, messages=sent.messages
    )


def _over(
    link: Link, workload: Workload, offers: Sequence[MultiNodePlan], own: Trial, nodes: int
) -> Trial:
    """Predict the layout that the ranks would choose on that link. Its plan counts them all."""
    best = min(offers, key=lambda offer: offer.cost(link))
    plan = best.plan.but(processes=nodes * best.plan.processes)
    trial = own.but(plan=plan, tokens_per_second=workload.batch_tokens / best.step_seconds(link))
    if plan.divides_model or own.plan.divides_model:
        return trial.but(memory_bytes=predict_memory(workload, plan), process_memory_bytes=None)
    return trial
