"""The ways to divide a model between the ranks, each with its predicted memory, traffic and time.

The times only rank the layouts for their trials. They count no overlap of traffic with arithmetic.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from lmkiln.config import Config
from lmkiln.console import size
from lmkiln.distributed.layouts.limits import why_not_split
from lmkiln.hardware.kernels import unsuited
from lmkiln.hardware.plan import PREFERENCE, HardwareConfig, Plan
from lmkiln.model.shape import round_up
from lmkiln.training.job import MultiNodePlan
from lmkiln.tuning.estimate import predict_memory, predict_traffic, rounds_in_step, shares_of
from lmkiln.tuning.options import Options, why_not_laid_out
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.workload import Workload

# Past this many tokens a micro-batch seldom gains, so the search starts there.
START_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32_768}
IDLE_TOKENS = {"cpu": 32, "mps": 256, "cuda": 256}  # a micro-batch's overhead, as tokens
USUAL_SHARE = 0.4  # of the measured matmul ceiling: what an uncompiled step reaches
RAGGED_TOKENS = 4096  # in a micro-batch that may be mostly padding
ASSUMED_FLOPS = 1e14  # of a GPU that has not been measured


class Prediction(Config):
    """A layout's memory, traffic and time for a step, on its busiest rank."""

    layout: str
    plan: Plan | None = None  # none if the layout cannot hold the model at any size
    memory_bytes: int | None = None
    bytes_sent: int | None = None
    seconds: float | None = None
    left_out: str = ""  # the reason, if it is

    @property
    def fits(self) -> bool:
        return not self.left_out

    @property
    def cost(self) -> float:
        return self.plan.penalised(self.seconds or 0) if self.plan else math.inf


def micro_batches_for(workload: Workload, plan: Plan) -> list[int]:
    """List sizes that split a rank's sequences about evenly, each half the one before."""
    sizes = [workload.busiest_rank(plan.data_parallel)]
    while sizes[-1] > 1:
        sizes.append(-(-sizes[-1] // 2))
    sizes = [n for n in sizes if n == 1 or n * plan.pipeline_parallel <= sizes[0]]  # one a stage
    if workload.shape.ragged and plan.has_fixed_shapes:  # a step's last one is padded to the full
        most = max(1, sizes[0] // 4, RAGGED_TOKENS // workload.shape.context)
        sizes = [n for n in sizes if n <= most]
    return list(dict.fromkeys(round_up(n, workload.shape.rows_together) for n in sizes))


def predict_layouts(plan: Plan, workload: Workload, options: Options) -> list[Prediction]:
    """Fit the plan's kernels to every layout of its processes. The likeliest winner is first.

    Those that do not fit follow, the smallest first, and then those that cannot hold the model.
    """
    limit, found = options.memory_for(plan.processes), dict[str, Prediction]()
    for laid_out in _layouts(plan, workload, options):
        axes = laid_out.tensor_parallel, laid_out.pipeline_parallel
        if why := why_not_split(workload.shape, workload.optimizer, *axes) or why_not_laid_out(
            laid_out
        ):
            found.setdefault(why, Prediction(layout=laid_out.layout, left_out=why))
        else:
            found[laid_out.layout] = _best_fit(laid_out, workload, options, limit)
    return sorted(
        found.values(), key=lambda x: (0, x.cost) if x.fits else (1, x.memory_bytes or math.inf)
    )


def fitted(plan: Plan, workload: Workload, options: Options) -> Plan:
    """Return the plan in the layout to try first, or in its smallest if none is predicted to fit.

    That is plain data parallelism if it fits: only a trial may show another to be faster.
    """
    predictions = predict_layouts(plan, workload, options)
    plain = (x for x in predictions if x.fits and x.plan and not x.plan.divides_model)
    first = next(plain, predictions[0]).plan
    assert first is not None, "options_for refuses pins that leave no layout"
    return first


def compute_seconds(workload: Workload, plan: Plan, options: Options) -> float:
    """Predict the seconds of a step's arithmetic, including a pipeline's idle time."""
    flops = options.matmul_flops.get("bf16" if plan.precision == "fp8" else plan.precision)
    speed = USUAL_SHARE * (flops or ASSUMED_FLOPS) / (plan.processes if plan.device == "cpu" else 1)
    return flops_in_step(workload, plan, IDLE_TOKENS[plan.device]) / speed


def flops_in_step(workload: Workload, plan: Plan, idle_tokens: int = 0) -> float:
    """Return the FLOPs that one rank could do in a step's time, if traffic took none."""
    again = 4 / 3 if plan.recompute else 1  # the blocks' forward pass runs twice
    shape = workload.shape
    head = 1 - (shape.flops_per_token - workload.flops_per_token) / shape.head.flops  # if sampled
    per_token = max(again * x.block_flops + head * x.head_flops for x in shares_of(shape, plan))
    rounds, length = rounds_in_step(workload, plan)
    turns = rounds * (length + plan.pipeline_parallel - 1)
    sequences = turns * plan.micro_batch
    if plan.pipeline_parallel == 1:
        sequences = workload.busiest_rank(plan.data_parallel)
    return per_token * (sequences * workload.shape.context + turns * idle_tokens)


def _layouts(plan: Plan, workload: Workload, options: Options) -> Iterator[Plan]:
    divisors = [n for n in range(1, plan.processes + 1) if plan.processes % n == 0]
    ways = [options.tensor_parallel] if options.tensor_parallel else divisors
    stages = [options.pipeline_parallel] if options.pipeline_parallel else divisors
    for tensor, pipeline, shard, once in product(ways, stages, options.shard, (True, False)):
        data, rest = divmod(plan.processes, tensor * pipeline)
        if not rest and data <= workload.sequences and (data > 1 if shard else not once):
            axes = {"tensor_parallel": tensor, "pipeline_parallel": pipeline, "shard": shard}
            yield _adapted(plan.but(**axes, reduce_once=once), options)


def _adapted(plan: Plan, options: Options) -> Plan:
    """Give up the graphs and the kernels that the layout rules out, unless they are pinned."""
    if plan.divides_model and False in options.graphs:
        plan = plan.but(graphs=False)
    for operation in unsuited(plan) if plan.tensor_parallel > 1 else ():
        plan = plan.but(**{operation: getattr(options, operation)[-1]})
    return plan


def _best_fit(plan: Plan, workload: Workload, options: Options, limit: int) -> Prediction:
    """Choose the micro-batch, and whether to recompute."""
    start = max(1, START_TOKENS[plan.device] // workload.shape.context)
    sizes = [n for n in micro_batches_for(workload, plan) if n <= start]
    if options.micro_batch:
        sizes = [min(options.micro_batch, workload.busiest_rank(plan.data_parallel))]
    plans = (plan.but(recompute=r, micro_batch=n) for r, n in product(options.recompute, sizes))
    predictions = [_predict(each, workload, options) for each in plans]
    if not (fitting := [each for each in predictions if (each.memory_bytes or 0) <= limit]):
        least = predictions[-1]
        reason = f"it needs about {size(least.memory_bytes or 0)} of {size(limit)}"
        return least.model_copy(update={"left_out": reason})
    return min(fitting, key=lambda each: each.cost) if plan.divides_model else fitting[0]


def _predict(plan: Plan, workload: Workload, options: Options) -> Prediction:
    sent = [stage.total for stage in predict_traffic(workload, plan)]
    waiting = max(each.seconds(options.link) for each in sent)
    return Prediction(
        layout=plan.layout,
        plan=plan,
        memory_bytes=predict_memory(workload, plan),
        bytes_sent=round(max(each.n_bytes for each in sent)),
        seconds=compute_seconds(workload, plan, options) + waiting,
    )


def why_first(predictions: Sequence[Prediction]) -> str:
    """Explain the choice of the first of `predict_layouts`, beside plain data parallelism."""
    first = predictions[0]
    plain = next((x for x in predictions if x.plan and not x.plan.divides_model), None)
    if plain is first:
        return f"the whole model fits, and no other is predicted to be {PREFERENCE - 1:.0%} faster"
    if plain is None:
        return "of those that the hardware keys allow, it is predicted to be the fastest"
    if not plain.fits:
        return "the whole model does not fit one device, and this is the fastest layout that does"
    gain = (plain.seconds or 0) / (first.seconds or 1)
    return f"it is predicted to be {gain:.2f} times as fast as plain data parallelism"


def layout_rows(predictions: Sequence[Prediction]) -> list[list[str]]:
    """Return a table of the predictions, with a header."""
    rows = [["layout", "memory", "sent a step", "step", ""]]
    for each in predictions:
        if each.left_out:
            rows.append([each.layout, "-", "-", "-", f"left out: {each.left_out}"])
        else:
            sizes = size(each.memory_bytes or 0), size(each.bytes_sent or 0)
            time = (each.seconds or 0) / (predictions[0].seconds or 1)
            rows.append([each.layout, *sizes, f"{time:.2f} x", ""])
    return rows


def stages_across(pins: HardwareConfig, nodes: int) -> int:
    """Return how many ways a pinned pipeline divides the layers between the nodes."""
    return 1 if pins.pipeline_parallel == "auto" else math.gcd(pins.pipeline_parallel, nodes)


def within_node(pins: HardwareConfig, nodes: int) -> HardwareConfig:
    """Return the pins that hold for one node's ranks by themselves."""
    if pins.pipeline_parallel == "auto":
        return pins
    stages = pins.pipeline_parallel // stages_across(pins, nodes)
    return pins.model_copy(update={"pipeline_parallel": stages})


def most_processes(sequences: int, pins: HardwareConfig, nodes: int) -> tuple[int, int]:
    """Return how many of the nodes a step has sequences for, and how many processes on each."""
    while not (shares := sequences * stages_across(pins, nodes) // nodes):
        nodes -= 1
    return nodes, shares * math.prod(within_node(pins, nodes).pinned_layout)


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
