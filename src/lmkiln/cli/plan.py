"""`lmkiln plan` and `size`."""

import math
import re
import shutil
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lmkiln.console import count, duration, say, table, warn
from lmkiln.console import size as in_bytes
from lmkiln.distributed.nodes import node_count
from lmkiln.errors import LmkilnError
from lmkiln.experiments import forecast
from lmkiln.experiments.data_size import source_tokens
from lmkiln.experiments.node_forecast import (
    LINK_NOTE,
    Speeds,
    measured_speeds,
    middle,
    predicted_speeds,
)
from lmkiln.experiments.run_time import RunTime, run_time
from lmkiln.experiments.scaling_law import stored_fit
from lmkiln.experiments.sizing import MOST_LAYERS, Size, Sizer, text_keys
from lmkiln.hardware.gpus import Gpu, find_gpu
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.hardware.probe import probe, require_usable_gpus
from lmkiln.recipe.params import Params
from lmkiln.recipe.params_file import load_params, recipe_values, set_params, with_values
from lmkiln.recipe.sized import remember, unset_keys
from lmkiln.runner.workspaces import find_workspace
from lmkiln.training.epochs import length_notes, source_draws, source_epochs
from lmkiln.tuning.layouts import USUAL_SHARE, Prediction, layout_rows, why_first, within_node
from lmkiln.tuning.options import options_for
from lmkiln.tuning.trial import Trial, measure
from lmkiln.tuning.tune import Tuning, stored_tuning, tune
from lmkiln.tuning.workload import Workload
from lmkiln.workspace import paths

TIMING_SECONDS = 4.0  # a forecast needs a steadier speed than a choice between plans does
LEAST_BATCH = {"cpu": 2048, "mps": 8192, "cuda": 16_384}  # tokens that keep one device busy
UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
PART = r"(\d+(?:\.\d+)?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?) ?"


class Machines(NamedTuple):
    """What a forecast is for."""

    gpu: Gpu | None  # or else this machine
    gpus: int  # in each node
    nodes: int
    price: float | None  # of them all, for an hour


def plan(gpu: str | None, gpus: int, price: float | None) -> None:
    """Forecast the workspace's run: measured on this machine, or predicted for `gpu`."""
    known, nodes = _named_gpu(gpu, gpus, price), node_count()
    root = find_workspace()
    params = load_params(root)
    if params.keeps_init:
        say("train.tokens is 0, so there is no pretraining to forecast.")
        return
    workload = forecast.planned_workload(params, root)
    lengths = source_tokens(params, workload.shape.vocab_size, root)
    fitted = params.train.resolved(params.model).fitted(lengths, params.model.context)
    workload = workload.model_copy(update={"steps": len(fitted.segments[-1])})
    if known:
        ends = predicted_speeds(workload, params.hardware, known, gpus, nodes)
    else:
        ends = measured_speeds(workload, _tuning(workload, params.hardware, root, nodes), nodes)
    run = run_time(params, root, lengths, workload, None if known else ends[0].plan.device)
    _show_forecast(params, root, workload, lengths, run, ends, Machines(known, gpus, nodes, price))


def _named_gpu(gpu: str | None, gpus: int, price: float | None) -> Gpu | None:
    """Check the flags that describe a machine, and return the GPU that they name."""
    if price is not None and not 0 <= price < math.inf:
        raise LmkilnError(f"--price is {price}, and should be 0 or more.")
    if gpus < 1 or (gpus > 1 and gpu is None):
        raise LmkilnError("--gpus should be 1 or more, and goes with --for.")
    return None if gpu is None else find_gpu(gpu)


def _show_forecast(
    params: Params,
    root: Path,
    workload: Workload,
    lengths: Mapping[str, float],
    run: RunTime,
    trials: Speeds,
    machines: Machines,
) -> None:
    """Print what the run will take, from a trial on this machine or from a GPU's description."""
    (slow, fast), (gpu, gpus, nodes, price) = trials, machines
    needs, notes = forecast.storage(params.data, workload, root), [LINK_NOTE] * (nodes > 1)
    if gpu:
        notes += forecast.prediction_notes(workload, slow.plan, gpu)
        each = f"{nodes} nodes of " * (nodes > 1)
        say(f"A prediction for {each}{gpus} x {gpu.name}. Nothing here was measured:")
    elif nodes > 1:
        say(f"\nA prediction for {nodes} nodes like this machine, which was measured alone:")
    else:
        say("\nMeasured on this machine:")

    ends = [run.parts(workload, trial) for trial in (fast, slow)]
    seconds = [sum(parts.values()) for parts in ends]
    spans = {name: _span(duration(parts[name]) for parts in ends) for name in ends[0]}
    speeds = (t.tokens_per_second or 0 for t in (slow, fast))
    speed = _span(count(n) if gpu or nodes > 1 else f"{n:,.0f}" for n in speeds)
    memory = f"{in_bytes(slow.memory_bytes or 0)} of tensors"
    if slow.process_memory_bytes:
        memory += f", {in_bytes(slow.process_memory_bytes)} in all"
    cost = "give --price"
    if price is not None:
        cost = f"{_span(f'{price * n / 3600:,.2f}' for n in seconds)} at {price:g} an hour"
    after = ", after those of train.lineage" * bool(params.train.lineage)
    table(
        [
            ("model", f"{params.model.arch}, {count(workload.shape.parameters)} parameters"),
            ("run", f"{count(workload.tokens)} tokens in {workload.steps:,} steps{after}"),
            *_epochs(params, lengths),
            ("plan", str(slow.plan)),
            *[("  on a fast link", str(fast.plan))] * (fast.plan != slow.plan),
            ("time", f"{_span(map(duration, seconds))}, for the whole of `lmkiln run`"),
            ("  training", f"{spans.pop('training')}, at {speed} tokens/s"),
            *((f"  {name}", span) for name, span in spans.items() if span != duration(0)),
            ("cost", cost),
            ("memory", f"{memory}, for each process"),
            ("download", in_bytes(needs.download_bytes)),
            ("disk", in_bytes(needs.disk_bytes)),
        ]
    )
    if gpu and nodes == 1 and slow.plan.processes > 1:
        _show_layouts(forecast.predicted_layouts(workload, params.hardware, gpu, gpus), gpu)
    if run.task_tokens is None:
        notes.append("eval.tasks are not included until `lmkiln run tasks` has fetched them.")
    notes += [f"The {stage} stage is not included." for stage in params.post_training]
    notes += ["The teacher's time is not included."] * (params.train.teacher != "none")
    for note in notes:
        say(note)
    settings = params.train.resolved(params.model)
    for note in length_notes(settings, lengths, params.model, params.data.weights):
        warn(note)
    if not gpu and (free := shutil.disk_usage(root).free) < needs.disk_bytes:
        warn(f"This disk has only {in_bytes(free)} free.")


def _show_layouts(predictions: list[Prediction], gpu: Gpu) -> None:
    say(f"\nThe layout is {predictions[0].layout}: {why_first(predictions)}.")
    table(layout_rows(predictions))
    say(f"The link is assumed to have {gpu.link}. On the machine, it is measured.\n")


def _epochs(params: Params, lengths: Mapping[str, float]) -> list[tuple[str, str]]:
    """Return a row for each source."""
    settings = params.train.resolved(params.model)
    epochs = source_epochs(settings, lengths, params.model.context, params.data.weights)
    if not params.data.mix:
        return [("epochs", f"{epochs['']:.2f}")]
    fitted = settings.fitted(lengths, params.model.context)
    total = sum((drawn := source_draws(fitted, params.model.context, params.data.weights)).values())
    return [
        ("epochs", f"{epochs[name]:.2f} of {name}, which is {drawn[name] / total:.1%} of the run")
        for name in drawn
    ]


def _tuning(workload: Workload, pins: HardwareConfig, root: Path, nodes: int) -> Tuning:
    """Return this machine's trials, making them if none are stored."""
    work = (workload, pins, probe())
    if (tuning := stored_tuning(root / paths.PLAN, *work, nodes)) is None:
        (tuning := tune(*work, nodes=nodes)).write(root / paths.PLANNED)
    return tuning


def _span(ends: Iterable[str]) -> str:
    """Join the ends of a range, or give one value if they read the same."""
    return " to ".join(dict.fromkeys(ends))


def size(
    time: str | None,
    cost: float | None,
    layers: int | None,
    gpu: str | None,
    gpus: int,
    price: float | None,
    dry_run: bool,
) -> None:
    """Choose the recipe's size and length for a budget, show the forecast, and write them."""
    known, seconds = _named_gpu(gpu, gpus, price), _seconds(time, cost, price)
    if layers is not None and not 1 <= layers <= MOST_LAYERS:
        raise LmkilnError(f"--layers is {layers}, and should be from 1 to {MOST_LAYERS}.")
    root, nodes = find_workspace(), node_count()
    params, tunings = load_params(root), dict[str, Tuning]()
    present, pins = forecast.planned_workload(params, root), params.hardware
    if not known:
        require_usable_gpus(pins.device)

    def speeds(workload: Workload) -> Speeds:
        if known:
            return predicted_speeds(workload, pins, known, gpus, nodes)
        return measured_speeds(workload, tunings[workload.shape.model_dump_json()], nodes)

    def timed(workload: Workload) -> Trial:
        if not known:
            say(f"\nTiming {workload.shape.layers} layers of width {workload.shape.width}.")
            tuning = tune(workload, pins, probe(), partial(measure, timing=TIMING_SECONDS), nodes)
            tunings[workload.shape.model_dump_json()] = tuning
        return middle(speeds(workload))

    machine = known.machine(gpus) if known else probe().machine
    options = options_for(present, within_node(pins, nodes), machine)
    device = options.base.device
    devices = gpus if known else len(probe().machine.devices(device))
    if known:
        flops = nodes * gpus * known.half_flops[0]
    else:
        flops = nodes * USUAL_SHARE * probe().matmul_ceiling(device, options.precision[0], devices)
    fit = stored_fit(params, root)

    def sizer_for(params: Params) -> Sizer:
        workload = forecast.planned_workload(params, root)
        lengths = source_tokens(params, workload.shape.vocab_size, root)
        run = run_time(params, root, lengths, workload, None if known else device)
        least_batch = nodes * devices * LEAST_BATCH[device]
        return Sizer(params, workload, lengths, timed, run, least_batch, *fit or ())

    sizer, text = sizer_for(params), dict[str, object]()
    if keys := [] if fit else _free_keys(params, root):  # a fit holds only for its own
        likely = Size.of_depth(layers) if layers else sizer.likeliest(seconds, flops)
        suited = text_keys(likely, sum(sizer.lengths.values()))
        text = {key: suited[key] for key in keys}
    if "model.context" in text and params.model.rotary_base == params.model.context:
        text["model.rotary_base"] = "auto"  # an upgraded workspace has the two equal
    if not text.items() <= recipe_values(params).items():
        context = suited["model.context"] if "model.context" in text else params.model.context
        batch = context * max(1, params.train.batch_tokens // params.model.context)
        anew = {"train.batch_tokens": batch, "train.tokens": batch, "train.lineage": []}
        sizer = sizer_for(with_values(params, text | anew))
    choice = sizer.for_depth(layers) if layers else sizer.for_time(seconds, flops)
    values, lengths, run = text | choice.values, sizer.lengths, sizer.run

    sized, before = with_values(params, values), params.model_dump()
    changes = [
        (key, str(value), f"was {old}" if old != value else "")
        for key, value in values.items()
        if (old := before[key.split(".")[0]][key.split(".")[1]]) != value
        or isinstance(value, int | float)
    ]
    say()
    table(changes)
    machines = Machines(known, gpus, nodes, price)
    _show_forecast(sized, root, choice.workload, lengths, run, speeds(choice.workload), machines)
    for limit in choice.limits:
        say(limit)
    if dry_run:
        say("\nparams.yaml is unchanged.")
        return
    set_params(root, {key: values[key] for key, *_ in changes})
    remember(root, text)
    if tuning := tunings.get(choice.workload.shape.model_dump_json()):
        tuning.serving(choice.workload, pins, nodes).write(root / paths.PLANNED)
    say("\nparams.yaml now has these values. `lmkiln run` trains it.")


def _free_keys(params: Params, root: Path) -> list[str]:
    """Name those of the vocabulary and the context that nothing else decides."""
    is_free = {
        "tokenizer.vocab_size": params.tokenizer.source == "train",
        "model.context": params.model.init == "scratch" and params.chat.batch_tokens == "auto",
    }
    return [key for key in unset_keys(params, root) if is_free[key]]


def _seconds(time: str | None, cost: float | None, price: float | None) -> float:
    """Return the budget in seconds, or 0 if none is given."""
    if cost is not None:
        if not price or not 0 < cost < math.inf:
            raise LmkilnError("--cost should be above 0, with a --price above 0 for each hour.")
        return 3600 * cost / price
    if time is None:
        return 0
    text = time.strip().lower()
    seconds = sum(float(number) * UNITS[unit[0]] for number, unit in re.findall(PART, text))
    if not re.fullmatch(f"({PART})+", text) or not seconds:
        raise LmkilnError(f"--time is {time!r}, and should have a unit, as 90s, 10m, 2h or 1h30m.")
    return seconds
