"""Tuning as the stages use it, and plan.json, its record."""

import tempfile
from contextlib import suppress
from pathlib import Path

from safetensors.torch import save_file

from lmkiln.config import Config
from lmkiln.console import count, detail, say, size, table, warn
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, write_versioned
from lmkiln.hardware import host
from lmkiln.hardware.machine import Probe
from lmkiln.hardware.plan import HardwareConfig, Plan
from lmkiln.hardware.process import is_out_of_memory
from lmkiln.model.contract import checked_model
from lmkiln.training.job import MultiNodePlan
from lmkiln.training.optimizer import CustomOptimizer
from lmkiln.tuning.estimate import predict_memory, predict_traffic, rounds_in_step
from lmkiln.tuning.kernels import KernelTrial, try_kernels
from lmkiln.tuning.layouts import (
    Prediction,
    layout_rows,
    multi_node_plans,
    predict_layouts,
    stages_across,
    with_fewer_layers,
    within_node,
)
from lmkiln.tuning.options import Options, options_for, require_layout
from lmkiln.tuning.search import DoesNotFit, Search
from lmkiln.tuning.trial import Measure, Trial, measure, run_trial
from lmkiln.tuning.verify import checked_stages, reference_bytes, reference_results
from lmkiln.tuning.workload import Workload, request_hash

VERSION = 1
FP8_WIDTH = 2048  # the narrowest at which fp8 has been seen to gain


class Tuning(Config):
    fingerprint: str  # of the machine
    request: str  # a hash of the workload and the pins
    plan: Plan | None
    problem: str | None  # why there is no plan
    trials: list[Trial]
    kernels: list[KernelTrial] = []  # on a GPU, each timed alone
    layouts: list[Prediction] = []  # of several processes, with the reason for each left out
    spreads: list[MultiNodePlan] = []  # over several nodes

    def require_plan(self) -> Plan:
        if self.plan is None:
            raise DoesNotFit(self.problem)
        return self.plan

    def chosen_trial(self) -> Trial:
        plan = self.require_plan()
        return next(trial for trial in self.trials if trial.plan == plan)

    def serving(self, workload: Workload, pins: HardwareConfig, nodes: int) -> "Tuning":
        """Return it for reuse with a workload that differs only in its number of steps."""
        return self.model_copy(update={"request": request_hash(workload, pins, nodes)})

    def write(self, path: Path) -> None:
        """Write the tuning, with the plan's fields at the top level, where people look for them."""
        plan = self.plan.model_dump() if self.plan else dict.fromkeys(Plan.model_fields)
        write_versioned(path, VERSION, plan | self.model_dump(exclude={"plan"}))


def read_tuning(path: Path) -> Tuning:
    content = read_versioned(path, VERSION)
    plan = {key: content.pop(key) for key in Plan.model_fields if key in content}
    return Tuning(plan=Plan(**plan) if plan["device"] else None, **content)


def check_plugins(workload: Workload, *, show: bool = False) -> None:
    """Check a user's own model and optimizer on the CPU, before any time is spent on them."""
    if workload.plugins:
        model = checked_model(workload.shape, show=show)
        if workload.optimizer_plugin:
            CustomOptimizer(model, workload.settings(), workload.optimizer_plugin).outline()


def tune(
    workload: Workload, pins: HardwareConfig, probe: Probe, work: Measure = measure, nodes: int = 1
) -> Tuning:
    """Choose a plan. A model too large for this machine is recorded, not raised."""
    check_plugins(workload, show=True)
    if pins.precision == "fp8" and workload.shape.width < FP8_WIDTH:
        warn(
            f"At a model.width of {workload.shape.width}, fp8 is likely to be slower than bf16. On "
            "an H100 it lost at a width of 768, and gained about a tenth at 2,048."
        )
    require_layout(workload, pins)
    if nodes > 1 and not workload.plugins:  # a user's code runs only in a layout that was tried
        tuning = _tune_as_node(workload, pins, probe, work, nodes)
    else:
        tuning = _tune_alone(workload, pins, probe, work)
    if tuning.problem:
        warn(tuning.problem)
    return tuning.model_copy(update={"request": request_hash(workload, pins, nodes)})


def _tune_as_node(
    workload: Workload, pins: HardwareConfig, probe: Probe, work: Measure, nodes: int
) -> Tuning:
    """Tune one node of several, alone, since the others may not be up yet.

    Its trials choose the kernels. It lists the layouts that fit, and the ranks choose from that
    list when they have measured their link.
    """
    own_pins = within_node(pins, nodes)
    tried = with_fewer_layers(workload, stages_across(pins, nodes))
    tuning = _tune_alone(tried, own_pins, probe, work)
    if tuning.problem and tried == workload:
        detail(f"The model does not fit one node. Trying its share among {nodes}.")
        tuning = _tune_alone(tried := with_fewer_layers(workload, nodes), own_pins, probe, work)
    if tuning.problem:
        return tuning
    options = _measured_options(tried, own_pins, probe)
    offers = multi_node_plans(workload, pins, options, nodes, tried, tuning.chosen_trial())
    if offers or (tried, own_pins) == (workload, pins):
        return tuning.model_copy(update={"spreads": offers})
    return tuning.model_copy(update={"plan": None, "problem": no_layout_fits(nodes)})


def no_layout_fits(nodes: int) -> str:
    return (
        f"No layout of {nodes} such nodes is predicted to fit. Add nodes, set any pinned hardware "
        "key to auto, or lower model.width, model.layers or model.context."
    )


def _measured_options(workload: Workload, pins: HardwareConfig, probe: Probe) -> Options:
    kind = probe.machine.best_device if pins.device == "auto" else pins.device
    speed = probe.accelerators[0] if probe.accelerators and kind != "cpu" else probe.cpu
    measured = (speed.matmul_flops, probe.cpu.matmul_libraries, probe.links.get(kind))
    return options_for(workload, pins, probe.machine, probe.all_reduce, *measured)


def _tune_alone(workload: Workload, pins: HardwareConfig, probe: Probe, work: Measure) -> Tuning:
    options = _measured_options(workload, pins, probe)
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:

        def run(plan: Plan) -> Trial:
            detail(f"trying {plan}")
            reference = Path(folder, f"reference-{checked_stages(plan)}.safetensors")
            if not reference.exists():
                # A model that is far too large is refused by formula, before any of it is built.
                if (needed := predict_memory(workload, plan)) > 2 * options.memory_bytes:
                    reason = f"would need about {size(needed)}"
                    return Trial(plan=plan, verdict="out of memory", reason=reason)
                _write_reference(workload, reference, checked_stages(plan))
            return run_trial(workload, plan, reference, _deadline(workload, plan, probe), work)

        budget = None if pins.tune_seconds == "auto" else pins.tune_seconds
        search = Search(workload, options, run, budget, lambda cases: try_kernels(cases, []))
        plan = problem = None
        try:
            plan = search.choose()
        except DoesNotFit as error:
            problem = str(error)
        finally:
            _show(search.kernels, list(search.trials.values()))
    tried = (each for each, trial in search.trials.items() if trial.verdict != "skipped")
    several = [each for each in (plan, *tried) if each and each.processes > 1]
    if layouts := predict_layouts(several[0], workload, options) if several else []:
        table(layout_rows(layouts), detail)
    if plan and (failed := _passed_over(plan, search.trials)):
        warn(f"The likeliest plan is not used ({failed.verdict}: {failed.reason}).")
    return Tuning(
        fingerprint=probe.machine.fingerprint,
        request=request_hash(workload, pins),
        plan=plan,
        problem=problem,
        trials=list(search.trials.values()),
        kernels=search.kernels,
        layouts=layouts,
    )


def _write_reference(workload: Workload, path: Path, stages: int = 1) -> None:
    shape, needed = workload.shape, reference_bytes(workload)
    problem = DoesNotFit(
        f"Checking the kernels at a model.context of {shape.context:,} does not fit in this "
        f"machine's memory: the reference needs {size(needed)} or more on the CPU. Lower "
        "model.context, model.heads or model.width."
    )
    if needed > host.memory_bytes():
        raise problem
    try:
        save_file(reference_results(workload, stages), path)
    except (RuntimeError, MemoryError) as error:
        raise (problem if is_out_of_memory(error) else error) from None


def _passed_over(chosen: Plan, trials: dict[Plan, Trial]) -> Trial | None:
    """Return the first trial, if it went wrong and the chosen plan differs in a main part."""
    first = next(iter(trials.values()))
    parts = ("precision", "processes", "compile", "graphs", "layout")
    fell_back = any(getattr(first.plan, part) != getattr(chosen, part) for part in parts)
    return first if fell_back and first.verdict in ("failed", "hung", "wrong") else None


def stored_tuning(
    path: Path, workload: Workload, pins: HardwareConfig, probe: Probe, nodes: int = 1
) -> Tuning | None:
    """Return the tuning in `path`, if it was made here for this work."""
    with suppress(LmkilnError):
        stored = read_tuning(path)
        made_for = (probe.machine.fingerprint, request_hash(workload, pins, nodes))
        if stored.plan and (stored.fingerprint, stored.request) == made_for:
            detail(f"Using the trials in {path}.")
            return stored
    return None


def current_tuning(
    path: Path, workload: Workload, pins: HardwareConfig, probe: Probe, nodes: int = 1
) -> Tuning:
    if stored := stored_tuning(path, workload, pins, probe, nodes):
        return stored
    say(f"{path} holds no plan for this machine and these settings. Tuning again.")
    return tune(workload, pins, probe, nodes=nodes)


def _deadline(workload: Workload, plan: Plan, probe: Probe) -> float:
    """Return the seconds until a trial counts as hung: its work at a tenth of the fp32 ceiling."""
    timed = max(2, rounds_in_step(workload, plan)[1] * (plan.pipeline_parallel > 1))
    tokens = 8 * timed * plan.micro_batch * workload.shape.context  # it repeats them
    flops = tokens * workload.shape.flops_per_token / plan.pipeline_parallel
    flops += 5 * 30 * workload.shape.block_parameters * workload.shape.width  # Newton-Schulz
    compiling = plan.compile or plan.attention.startswith("flex") or plan.block != "torch"
    sharing = plan.processes if plan.device == "cpu" else 1
    ceiling = probe.matmul_ceiling(plan.device, "fp32", 1) / sharing
    link, drawing = probe.links.get(plan.device), workload.shape.parameters / 1e7
    sending = max(x.total.seconds(link) for x in predict_traffic(workload, plan)) if link else 0
    return (900 if compiling else 120) + drawing + 10 * (flops / ceiling + sending)


def _show(kernels: list[KernelTrial], trials: list[Trial]) -> None:
    times = [(x, f"{x.milliseconds:.3g} ms" if x.milliseconds else x.verdict) for x in kernels]
    if times:
        table([[x.operation, x.kernel, time, x.reason] for x, time in times], detail)
    rows = [["plan", "tokens/s", "memory", "error", "verdict"]]
    for trial in trials:
        speed = count(trial.tokens_per_second) if trial.tokens_per_second else "-"
        memory = size(trial.memory_bytes) if trial.memory_bytes else "-"
        error = "-" if trial.error is None else f"{trial.error:.0e}"
        verdict = ": ".join(filter(None, (trial.verdict, trial.reason)))
        rows.append([str(trial.plan), speed, memory, error, verdict])
    table(rows, detail)
