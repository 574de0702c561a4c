"""`lmkiln plan`."""

import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from lmkiln.console import count, duration, say, size, table, warn
from lmkiln.errors import LmkilnError
from lmkiln.experiments import forecast
from lmkiln.experiments.data_size import source_tokens
from lmkiln.experiments.run_time import RunTime, run_time
from lmkiln.hardware.gpus import Gpu, find_gpu
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.hardware.probe import probe
from lmkiln.pipeline.setup import find_workspace
from lmkiln.recipe.params import Params
from lmkiln.recipe.params_file import load_params
from lmkiln.training.epochs import length_notes, source_epochs
from lmkiln.tuning.layouts import Prediction, layout_rows, why_first
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.tune import stored_tuning, tune
from lmkiln.tuning.workload import Workload
from lmkiln.workspace import paths


def plan(gpu: str | None, gpus: int, price: float | None) -> None:
    """Forecast the workspace's run: measured on this machine, or predicted for `gpu`."""
    known = machine_of(gpu, gpus, price)
    root = find_workspace()
    params = load_params(root)
    if params.keeps_init:
        say("train.tokens is 0, so there is no pretraining to forecast.")
        return
    workload = forecast.planned_workload(params, root)
    lengths = source_tokens(params, workload.shape.vocab_size, root)
    fitted = params.train.resolved(params.model).fitted(lengths.values(), params.model.context)
    workload = workload.model_copy(update={"steps": len(fitted.segments[-1])})
    basis = known or _measured_trial(workload, params.hardware, root)
    device = basis.plan.device if isinstance(basis, Trial) else None
    run = run_time(params, root, lengths, workload, device)
    show_forecast(params, root, workload, lengths, run, basis, gpus, price)


def machine_of(gpu: str | None, gpus: int, price: float | None) -> Gpu | None:
    """Check the flags that describe a machine, and return the GPU that they name."""
    if price is not None and not 0 <= price < math.inf:
        raise LmkilnError(f"--price is {price}, and should be 0 or more.")
    if gpus < 1 or (gpus > 1 and gpu is None):
        raise LmkilnError("--gpus should be 1 or more, and goes with --for.")
    return None if gpu is None else find_gpu(gpu)


def show_forecast(
    params: Params,
    root: Path,
    workload: Workload,
    lengths: Mapping[str, float],
    run: RunTime,
    basis: Trial | Gpu,
    gpus: int,
    price: float | None,
) -> None:
    """Print what the run will take, from a trial on this machine or from a GPU's description."""
    needs = forecast.storage(params.data, workload, root)
    if isinstance(basis, Trial):
        slow, fast, notes = basis, basis, []
        say("\nMeasured on this machine:")
    else:
        slow, fast = forecast.predicted_range(workload, params.hardware, basis, gpus)
        notes = forecast.prediction_notes(workload, slow.plan, basis)
        say(f"A prediction for {gpus} x {basis.name}. Nothing here was measured:")

    ends = [run.parts(workload, trial) for trial in (fast, slow)]
    seconds = [sum(parts.values()) for parts in ends]
    spans = {name: _span(duration(parts[name]) for parts in ends) for name in ends[0]}
    speeds = (t.tokens_per_second or 0 for t in (slow, fast))
    speed = _span(count(n) if isinstance(basis, Gpu) else f"{n:,.0f}" for n in speeds)
    memory = f"{size(slow.memory_bytes or 0)} of tensors"
    if slow.process_memory_bytes:
        memory += f", {size(slow.process_memory_bytes)} in all"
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
            ("time", f"{_span(map(duration, seconds))}, for the whole of `lmkiln run`"),
            ("  training", f"{spans.pop('training')}, at {speed} tokens/s"),
            *((f"  {name}", span) for name, span in spans.items() if span != duration(0)),
            ("cost", cost),
            ("memory", f"{memory}, for each process"),
            ("download", size(needs.download_bytes)),
            ("disk", size(needs.disk_bytes)),
        ]
    )
    if isinstance(basis, Gpu) and slow.plan.processes > 1:
        _show_layouts(forecast.predicted_layouts(workload, params.hardware, basis, gpus), basis)
    if run.task_tokens is None:
        notes.append("eval.tasks are not included until `lmkiln run tasks` has fetched them.")
    for note in notes + ["Tuning the chat is not included."] * params.chat.is_on:
        say(note)
    settings = params.train.resolved(params.model)
    for note in length_notes(settings, lengths, params.model, params.data.weights):
        warn(note)
    if isinstance(basis, Trial) and (free := shutil.disk_usage(root).free) < needs.disk_bytes:
        warn(f"This disk has only {size(free)} free.")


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
    total = sum((drawn := forecast.tokens_drawn(params, lengths)).values())
    return [
        ("epochs", f"{epochs[name]:.2f} of {name}, which is {drawn[name] / total:.1%} of the run")
        for name in drawn
    ]


def _measured_trial(workload: Workload, pins: HardwareConfig, root: Path) -> Trial:
    """Return the fastest trial on this machine, tuning first if no trials are stored."""
    work = (workload, pins, probe())
    if (tuning := stored_tuning(root / paths.PLAN, *work)) is None:
        (tuning := tune(*work)).write(root / paths.PLANNED)
    return tuning.chosen_trial()


def _span(ends: Iterable[str]) -> str:
    """Join the ends of a range, or give one value if they read the same."""
    return " to ".join(dict.fromkeys(ends))
