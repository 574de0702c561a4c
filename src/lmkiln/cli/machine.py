"""`lmkiln doctor`."""

from pathlib import Path

from lmkiln.console import flops, say, size, table
from lmkiln.errors import LmkilnError
from lmkiln.files import require_replaceable
from lmkiln.hardware import probe
from lmkiln.hardware.discovery import discover, measure
from lmkiln.hardware.machine import Device, Probe, Speed
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.model.config import ModelConfig
from lmkiln.selfcheck.report import FULL, SMALL, check_machine
from lmkiln.training.config import TrainConfig
from lmkiln.tuning.tune import tune
from lmkiln.tuning.workload import workload_of

FULL_SECONDS = 3600  # enough for a slow GPU, so that only a hang meets it


def doctor(refresh: bool, full: bool, out: Path | None) -> int:
    """Check this machine. Exits with 1 if a GPU cannot be used or training is wrong."""
    if out and not full:
        raise LmkilnError("--out goes with --full.")
    out = out or Path("gpu-check.json")
    if full:
        require_replaceable(out, '"failures": ')
    machine = discover()
    result = measure(machine)
    if refresh:
        probe.forget_probe()
        result.write(probe.cache_path(machine))
    table(_facts(result))
    probe.show_warnings(result)
    if full:
        if not machine.accelerators:
            say("\nThere is no GPU to use, so the check takes its small form, on the CPU.")
        form = FULL if machine.accelerators else SMALL
        return check_machine(form, result, FULL_SECONDS, out)

    say("\nChecking a small model's training against the CPU reference.")
    try:
        workload = workload_of(ModelConfig(), TrainConfig(), vocab_size=4096)
        tune(workload, HardwareConfig(tune_seconds=0), result).require_plan()
    except LmkilnError as error:
        say(f"\nThis machine cannot train. {error}")
        return 1
    say("\nThis machine can train" + (", but not on every GPU." if machine.problems else "."))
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
    for index, (gpu, speed) in enumerate(
        zip(machine.accelerators, result.accelerators, strict=True)
    ):
        rows += _device_facts(f"{gpu.type}:{index}", gpu, speed)
    if reduce := result.all_reduce:
        peers = sum(map(sum, machine.peer_access)) - len(machine.peer_access)
        rows.append(("peer access", f"claimed by {peers // 2} pairs of GPUs"))
        rate = reduce.bytes_per_second
        rows.append(("all-reduce", f"correct, {size(rate)}/s" if rate else "fails"))
    rows += [(f"{kind} link", str(link)) for kind, link in result.links.items()]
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
