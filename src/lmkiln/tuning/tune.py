"""Tuning as the stages use it, and plan.json, its record."""

import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path

from safetensors.torch import save_file

from lmkiln.config import Config
from lmkiln.console import count, detail, say, size, table, warn
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, read_versioned, write_versioned
from lmkiln.hardware import host
from lmkiln.hardware.config import HardwareConfig
from lmkiln.hardware.machine import Probe
from lmkiln.hardware.memory import is_out_of_memory
from lmkiln.hardware.plan import Plan
from lmkiln.tuning.estimate import predict_memory
from lmkiln.tuning.options import options_for
from lmkiln.tuning.plugins import check_plugins
from lmkiln.tuning.search import DoesNotFit, Search
from lmkiln.tuning.trial import Measure, Trial, measure, run_trial
from lmkiln.tuning.verify import reference_bytes, reference_results
from lmkiln.tuning.workload import Workload

VERSION = 1


class Tuning(Config):
    fingerprint: str  # of the machine
    request: str  # a hash of the workload and the pins
    plan: Plan | None
    problem: str | None  # why there is no plan
    trials: list[Trial]

    def require_plan(self) -> Plan:
        if self.plan is None:
            raise DoesNotFit(self.problem)
        return self.plan

    def chosen_trial(self) -> Trial:
        plan = self.require_plan()
        return next(trial for trial in self.trials if trial.plan == plan)

    def serving(self, workload: Workload, pins: HardwareConfig) -> "Tuning":
        """Return it as the tuning of a workload that differs only in its number of steps."""
        return self.model_copy(update={"request": _request(workload, pins)})

    def write(self, path: Path) -> None:
        """Write the tuning, with the plan's fields at the top level, where people look for them."""
        plan = self.plan.model_dump() if self.plan else dict.fromkeys(Plan.model_fields)
        write_versioned(path, VERSION, plan | self.model_dump(exclude={"plan"}))


def read_tuning(path: Path) -> Tuning:
    content = read_versioned(path, VERSION)
    plan = {key: content.pop(key) for key in Plan.model_fields if key in content}
    return Tuning(plan=Plan(**plan) if plan["device"] else None, **content)


def tune(workload: Workload, pins: HardwareConfig, probe: Probe, work: Measure = measure) -> Tuning:
    """Choose a plan. A model too large for this machine is recorded, not raised."""
    check_plugins(workload, show=True)
    flops = probe.accelerators[0].matmul_flops if probe.accelerators else None
    libraries = probe.cpu.matmul_libraries
    options = options_for(workload, pins, probe.machine, probe.all_reduce, flops, libraries)
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
        reference = Path(folder, "reference.safetensors")

        def run(plan: Plan) -> Trial:
            detail(f"trying {plan}")
            if not reference.exists():
                # A model that is far too large is refused by formula, before any of it is built.
                if (needed := predict_memory(workload, plan)) > 2 * options.memory_bytes:
                    reason = f"would need about {size(needed)}"
                    return Trial(plan=plan, verdict="out of memory", reason=reason)
                _write_reference(workload, reference)
            return run_trial(workload, plan, reference, _deadline(workload, plan, probe), work)

        budget = None if pins.tune_seconds == "auto" else pins.tune_seconds
        search, plan, problem = Search(workload, options, run, budget), None, None
        try:
            plan = search.choose()
        except DoesNotFit as error:
            problem = str(error)
        finally:
            _show(list(search.trials.values()))
    if problem:
        warn(problem)
    elif plan and (failed := _passed_over(plan, search.trials)):
        warn(f"The likeliest plan is not used ({failed.verdict}: {failed.reason}).")
    return Tuning(
        fingerprint=probe.machine.fingerprint,
        request=_request(workload, pins),
        plan=plan,
        problem=problem,
        trials=list(search.trials.values()),
    )


def _write_reference(workload: Workload, path: Path) -> None:
    shape, needed = workload.shape, reference_bytes(workload)
    problem = DoesNotFit(
        f"Checking the kernels at a model.context of {shape.context:,} does not fit in this "
        f"machine's memory: the reference needs {size(needed)} or more on the CPU. Lower "
        "model.context, model.heads or model.width."
    )
    if needed > host.memory_bytes():
        raise problem
    try:
        save_file(reference_results(workload), path)
    except (RuntimeError, MemoryError) as error:
        raise (problem if is_out_of_memory(error) else error) from None


def _passed_over(chosen: Plan, trials: dict[Plan, Trial]) -> Trial | None:
    """Return the first trial, if it went wrong and the plan has fallen back from its main parts."""
    first = next(iter(trials.values()))
    parts = ("precision", "processes", "compile")
    fell_back = any(getattr(first.plan, part) != getattr(chosen, part) for part in parts)
    return first if fell_back and first.verdict in ("failed", "hung", "wrong") else None


def stored_tuning(
    path: Path, workload: Workload, pins: HardwareConfig, probe: Probe
) -> Tuning | None:
    """Return the tuning in `path`, if it was made here for this work."""
    with suppress(LmkilnError):
        stored = read_tuning(path)
        made_for = (probe.machine.fingerprint, _request(workload, pins))
        if stored.plan and (stored.fingerprint, stored.request) == made_for:
            detail(f"Using the trials in {path}.")
            return stored
    return None


def current_tuning(path: Path, workload: Workload, pins: HardwareConfig, probe: Probe) -> Tuning:
    if stored := stored_tuning(path, workload, pins, probe):
        return stored
    say(f"{path} holds no plan for this machine and these settings. Tuning again.")
    return tune(workload, pins, probe)


def _request(workload: Workload, pins: HardwareConfig) -> str:
    text = workload.model_dump_json() + pins.model_dump_json()
    text += "".join(digest([plugin.digest, plugin.custom]) for plugin in workload.plugins)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _deadline(workload: Workload, plan: Plan, probe: Probe) -> float:
    """Return the seconds until a trial counts as hung: its work at a tenth of the fp32 ceiling."""
    flops = 16 * plan.micro_batch * workload.shape.context * workload.shape.flops_per_token
    flops += 5 * 30 * workload.shape.block_parameters * workload.shape.width  # Newton-Schulz
    compiling = plan.compile or plan.attention.startswith("flex")
    ceiling = probe.matmul_ceiling(plan.device, "fp32", 1) / (
        plan.processes if plan.device == "cpu" else 1
    )
    return (900 if compiling else 120) + 10 * flops / ceiling


def _show(trials: list[Trial]) -> None:
    header = "processes micro-batch precision attention loss extras tokens/s memory error verdict"
    rows = [header.split()]
    for trial in trials:
        plan = trial.plan
        switches = ("compile", "recompute", "shard", "reduce_once")
        extras = [name for name in switches if getattr(plan, name)]
        extras += ["onednn"] * (plan.matmul == "onednn")
        rows.append(
            [
                *map(str, (plan.processes, plan.micro_batch, plan.precision)),
                *(plan.attention, plan.loss, "+".join(extras) or "-"),
                count(trial.tokens_per_second) if trial.tokens_per_second else "-",
                size(trial.memory_bytes) if trial.memory_bytes else "-",
                "-" if trial.error is None else f"{trial.error:.0e}",
                ": ".join(filter(None, (trial.verdict, trial.reason))),
            ]
        )
    table(rows, detail)
