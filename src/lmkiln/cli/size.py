"""`lmkiln size`."""

import math
import re
from functools import partial

from lmkiln.cli.plan import machine_of, show_forecast
from lmkiln.console import say, table
from lmkiln.errors import LmkilnError
from lmkiln.experiments import forecast
from lmkiln.experiments.data_size import source_tokens
from lmkiln.experiments.run_time import run_time
from lmkiln.experiments.scaling_law import stored_fit
from lmkiln.experiments.sizes import MOST_LAYERS, usual_tokens
from lmkiln.experiments.sizing import Sizer
from lmkiln.hardware.probe import probe
from lmkiln.recipe.params_file import load_params, set_params, with_values
from lmkiln.runner.workspaces import find_workspace
from lmkiln.tuning.layouts import USUAL_SHARE
from lmkiln.tuning.options import options_for
from lmkiln.tuning.trial import Trial, measure
from lmkiln.tuning.tune import Tuning, tune
from lmkiln.tuning.workload import Workload
from lmkiln.workspace import paths

TIMING_SECONDS = 4.0  # a forecast needs a steadier speed than a choice between plans does
LEAST_BATCH = {"cpu": 2048, "mps": 8192, "cuda": 16_384}  # tokens that keep one device busy
UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
PART = r"(\d+(?:\.\d+)?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?) ?"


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
    known, seconds = machine_of(gpu, gpus, price), _seconds(time, cost, price)
    if layers is not None and not 1 <= layers <= MOST_LAYERS:
        raise LmkilnError(f"--layers is {layers}, and should be from 1 to {MOST_LAYERS}.")
    root = find_workspace()
    params, tunings = load_params(root), dict[str, Tuning]()
    present, pins = forecast.planned_workload(params, root), params.hardware
    lengths = source_tokens(params, present.shape.vocab_size, root)

    def timed(workload: Workload) -> Trial:
        if known:
            return forecast.predicted_trial(workload, pins, known, gpus)
        say(f"\nTiming {workload.shape.layers} layers of width {workload.shape.width}.")
        tuning = tune(workload, pins, probe(), partial(measure, timing=TIMING_SECONDS))
        tunings[workload.shape.model_dump_json()] = tuning
        return tuning.chosen_trial()

    options = options_for(present, pins, known.machine(gpus) if known else probe().machine)
    device = options.base.device
    devices = gpus if known else len(probe().machine.devices(device))
    if known:
        flops = gpus * known.half_flops[0]
    else:
        flops = USUAL_SHARE * probe().matmul_ceiling(device, options.precision[0], devices)
    rule, loss = stored_fit(params, root) or (usual_tokens, None)
    run = run_time(params, root, lengths, present, None if known else device)
    sizer = Sizer(params, present, lengths, timed, run, devices * LEAST_BATCH[device], rule, loss)
    choice = sizer.for_depth(layers) if layers else sizer.for_time(seconds, flops)

    sized, before = with_values(params, choice.values), params.model_dump()
    changes = [
        (key, str(value), f"was {old}" if old != value else "")
        for key, value in choice.values.items()
        if (old := before[key.split(".")[0]][key.split(".")[1]]) != value
        or isinstance(value, int | float)
    ]
    say()
    table(changes)
    show_forecast(sized, root, choice.workload, lengths, run, known or choice.trial, gpus, price)
    for limit in choice.limits:
        say(limit)
    if dry_run:
        say("\nparams.yaml is unchanged.")
        return
    set_params(root, {key: choice.values[key] for key, *_ in changes})
    if tuning := tunings.get(choice.workload.shape.model_dump_json()):
        tuning.serving(choice.workload, pins).write(root / paths.PLANNED)
    say("\nparams.yaml now has these values. `lmkiln run` trains it.")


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
