"""`lmkiln doctor` and `plan`."""

import math
import shutil

from lmkiln.console import count, duration, flops, say, size, table, warn
from lmkiln.errors import LmkilnError
from lmkiln.hardware import probe
from lmkiln.hardware.cards import find_card
from lmkiln.hardware.config import HardwareConfig
from lmkiln.hardware.discovery import discover
from lmkiln.hardware.machine import Device, Probe, Speed
from lmkiln.model.config import ModelConfig
from lmkiln.pipeline import forecast, paths
from lmkiln.pipeline.params_file import load_params
from lmkiln.pipeline.workspace import find_workspace
from lmkiln.training.config import TrainConfig
from lmkiln.tuning.tune import stored_tuning, tune
from lmkiln.tuning.workload import workload_of


def doctor(refresh: bool) -> int:
    """Exits with 1 if a card cannot be used, or if no way of training computes correctly."""
    machine = discover()
    result = probe.measure(machine)
    if refresh:
        result.write(probe.cache_path(machine))
    table(_facts(result))
    probe.show_warnings(result)

    say("\nChecking a small model's training against the CPU reference.")
    try:
        workload = workload_of(ModelConfig(layers=2), TrainConfig(), vocab_size=4096)
        tune(workload, HardwareConfig(tune_seconds=0), result).require_plan()
    except LmkilnError as error:
        say(f"\nThis machine cannot train. {error}")
        return 1
    say("\nThis machine can train" + (", but not on every card." if machine.problems else "."))
    return 1 if machine.problems else 0


def _facts(result: Probe) -> list[tuple[str, str]]:
    machine = result.machine
    rows = [
        ("system", f"{machine.system}, {machine.cores} cores"),
        ("disk", f"{size(result.free_disk_bytes)} free"),
        ("torch", machine.torch),
        ("triton", machine.triton or "not installed"),
        ("compiler", machine.compiler or "none"),
        *_device_facts("cpu", machine.cpu, result.cpu),
    ]
    for index, (card, speed) in enumerate(
        zip(machine.accelerators, result.accelerators, strict=True)
    ):
        rows += _device_facts(f"{card.type}:{index}", card, speed)
    if reduce := result.all_reduce:
        peers = sum(map(sum, machine.peer_access)) - len(machine.peer_access)
        rows.append(("peer access", f"claimed by {peers // 2} pairs of cards"))
        rate = reduce.bytes_per_second
        rows.append(("all-reduce", f"correct, {size(rate)}/s" if rate else "fails"))
    return rows


def _device_facts(label: str, device: Device, speed: Speed) -> list[tuple[str, str]]:
    traits = (
        device.name,
        device.capability and f"sm_{device.capability}",
        device.gfx,
        device.driver and f"driver {device.driver}",
        device.shared_memory_bytes and f"{device.shared_memory_bytes:,} bytes of shared memory",
    )
    memory = f"{size(speed.free_memory_bytes)} free of {size(device.memory_bytes)}"
    return [
        (label, ", ".join(str(trait) for trait in traits if trait)),
        ("  memory", f"{memory}, {size(speed.memory_bytes_per_second)}/s"),
        ("  matmul", ", ".join(f"{p} {flops(rate)}" for p, rate in speed.matmul_flops.items())),
    ]


def plan(card: str | None, cards: int, price: float | None) -> None:
    if price is not None and not 0 <= price < math.inf:
        raise LmkilnError(f"--price is {price}, and should be 0 or more.")
    if cards < 1 or (cards > 1 and card is None):
        raise LmkilnError("--cards should be 1 or more, and goes with --for.")
    root = find_workspace()
    params = load_params(root)
    workload = forecast.planned_workload(params, root)
    needs = forecast.storage(params.data, workload, root)
    if card is None:
        work = (workload, params.hardware, probe.probe())
        if (tuning := stored_tuning(root / paths.PLAN, *work)) is None:
            (tuning := tune(*work)).write(root / paths.PLANNED)
        chosen = tuning.require_plan()
        trial = next(trial for trial in tuning.trials if trial.plan == chosen)
        say("\nMeasured on this machine:")
    else:
        trial = forecast.predicted_trial(workload, params.hardware, find_card(card), cards)
        say(f"A prediction for {cards} x {find_card(card).name}. Nothing here was measured:")

    seconds = forecast.training_seconds(workload, params.data.val_tokens, trial)
    memory = f"{size(trial.memory_bytes or 0)} of tensors"
    if trial.process_memory_bytes:
        memory += f", {size(trial.process_memory_bytes)} in all"
    cost = (
        "give --price" if price is None else f"{price * seconds / 3600:,.2f} at {price:g} an hour"
    )
    table(
        [
            ("model", f"{params.model.arch}, {count(workload.shape.parameters)} parameters"),
            ("run", f"{count(workload.tokens)} tokens in {workload.steps:,} steps"),
            ("epochs", f"{needs.epochs:.2f}"),
            ("plan", str(trial.plan)),
            ("time", f"{duration(seconds)}, at {trial.tokens_per_second:,.0f} tokens/s"),
            ("cost", cost),
            ("memory", f"{memory}, for each process"),
            ("download", size(needs.download_bytes)),
            ("disk", size(needs.disk_bytes)),
        ]
    )
    if card is None and (free := shutil.disk_usage(root).free) < needs.disk_bytes:
        warn(f"This disk has only {size(free)} free.")
