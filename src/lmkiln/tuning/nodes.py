"""The layouts of a run over several nodes, predicted from one node's trials."""

import math
from dataclasses import replace

from lmkiln.hardware.config import HardwareConfig
from lmkiln.training.job import MultiNodePlan
from lmkiln.tuning.estimate import predict_traffic
from lmkiln.tuning.layouts import compute_seconds, predict_layouts
from lmkiln.tuning.options import Options
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.workload import Workload


def stages_across(pins: HardwareConfig, nodes: int) -> int:
    """Return how many ways a pinned pipeline divides the layers between the nodes."""
    return 1 if pins.pipeline_parallel == "auto" else math.gcd(pins.pipeline_parallel, nodes)


def within_node(pins: HardwareConfig, nodes: int) -> HardwareConfig:
    """Return the pins that hold for one node's ranks by themselves."""
    if pins.pipeline_parallel == "auto":
        return pins
    stages = pins.pipeline_parallel // stages_across(pins, nodes)
    return pins.model_copy(update={"pipeline_parallel": stages})


def with_fewer_layers(workload: Workload, parts: int) -> Workload:
    """Return a model as large as a node's share of the layers, to try kernels on."""
    shape = workload.shape.with_layers(-(-workload.shape.layers // parts))
    return workload if parts == 1 else workload.model_copy(update={"shape": shape})


def multi_node_plans(
    workload: Workload,
    pins: HardwareConfig,
    options: Options,
    nodes: int,
    tried: Workload,
    trial: Trial,
) -> list[MultiNodePlan]:
    """List the layouts over all nodes that are predicted to fit, given one node's best trial."""
    own, everywhere = trial.plan, trial.plan.but(processes=nodes * trial.plan.processes)
    assert trial.tokens_per_second
    waiting = max(x.total.seconds(options.link) for x in predict_traffic(tried, own))
    measured = tried.batch_tokens / trial.tokens_per_second
    correction = max(measured - waiting, measured / 2) / compute_seconds(tried, own, options)
    # A CPU's processes share its memory and its cores, and each node brings a CPU.
    times = nodes if own.device == "cpu" else 1
    options = replace(
        options,
        memory_bytes=times * options.memory_bytes,
        tensor_parallel=own.tensor_parallel,  # which never leaves a node
        pipeline_parallel=None if pins.pipeline_parallel == "auto" else pins.pipeline_parallel,
    )
    offers = []
    for prediction in predict_layouts(everywhere, workload, options):
        plan = prediction.plan
        if plan and not (plan.divides_model or own.divides_model) and tried == workload:
            most = workload.busiest_rank(everywhere.processes)
            plan = everywhere.but(micro_batch=min(own.micro_batch, most))  # as its trials found it
        elif plan is None or not prediction.fits:
            continue
        data_stays = plan.pipeline_parallel % nodes == 0
        stages = predict_traffic(workload, plan)
        near = max((x.tensor + data_stays * x.data).seconds(options.link) for x in stages)
        across = (x.pipeline + (not data_stays) * x.data for x in stages)
        far = max(across, key=lambda sent: sent.n_bytes)
        seconds = correction * compute_seconds(workload, plan, options) / times + near
        plan = plan.but(processes=own.processes)
        offers.append(
            MultiNodePlan(plan=plan, seconds=seconds, bytes_sent=far.n_bytes, messages=far.messages)
        )
    return offers
