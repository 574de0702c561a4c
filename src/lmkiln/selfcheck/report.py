"""The check as a whole: kernels, then tuned runs under memory bounds, then the baseline."""

import json
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.config import Auto
from lmkiln.console import say
from lmkiln.errors import LmkilnError
from lmkiln.hardware.config import HardwareConfig, Precision
from lmkiln.hardware.isolation import Failure, run_isolated
from lmkiln.hardware.machine import Probe
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.pipeline import paths
from lmkiln.pipeline.jobs import training_job
from lmkiln.selfcheck.baseline import baseline_tokens_per_second
from lmkiln.selfcheck.kernels import check_kernels
from lmkiln.selfcheck.synthetic import write_synthetic_data
from lmkiln.training.config import TrainConfig
from lmkiln.training.launch import launch
from lmkiln.tuning.options import options_for
from lmkiln.tuning.search import first_guesses
from lmkiln.tuning.tune import tune
from lmkiln.tuning.workload import Workload, workload_of

VERSION = 1
CURVE_TOLERANCE = {"fp32": 1e-3, "fp16": 5e-2, "bf16": 5e-2}  # between two runs' losses at a step
RUN_SECONDS = 45  # a run is not begun with less time left than this


@dataclass(frozen=True)
class Size:
    model: ModelConfig
    train: TrainConfig
    vocab_size: int
    memory_gb: tuple[float, ...]
    tune_seconds: float
    compile: bool
    precision: Auto | Precision = "auto"

    @property
    def workload(self) -> Workload:
        return workload_of(self.model, self.train, self.vocab_size)


FULL = Size(
    ModelConfig(layers=12, heads=6, width=768, context=1024),
    TrainConfig(tokens=16 * 2**16, batch_tokens=2**16),
    vocab_size=50_257,
    memory_gb=(24, 16),
    tune_seconds=30,
    compile=True,
)
SMALL = Size(
    ModelConfig(layers=2, heads=2, width=64, context=64),
    TrainConfig(tokens=30 * 1024, batch_tokens=1024),
    vocab_size=500,
    memory_gb=(0.012, 0.006),
    tune_seconds=0,
    compile=False,
    precision="fp32",  # in which each of those bounds forces a smaller micro-batch
)


def run_checks(size: Size, probe: Probe, seconds: float) -> dict[str, Any]:
    """The report. Whatever failed or found no time is listed under `failures`."""
    started, failures = time.monotonic(), list(probe.machine.problems)
    workload = size.workload

    def left() -> float:
        return seconds - (time.monotonic() - started)

    def attempt(name: str, part: Callable[[], Any], needs: float = 5) -> Any:
        say(f"\n{name}")
        if left() < needs:
            failures.append(f"{name}: no time was left")
            return None
        try:
            return part()
        except (Failure, LmkilnError) as error:
            failures.append(f"{name}: {error.reason if isinstance(error, Failure) else error}")
            return None

    options = options_for(
        workload, HardwareConfig(processes=1, precision=size.precision), probe.machine
    )
    plans = [p for p in first_guesses(workload, options) if p.precision == options.precision[0]]
    pins = HardwareConfig(
        compile=size.compile and True in options.compile,
        precision=size.precision,
        tune_seconds=size.tune_seconds,
    )
    runs: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
        root = Path(folder)
        write_synthetic_data(root, size.vocab_size, workload.tokens + 1, workload.batch_tokens)
        for bound in (None, *size.memory_gb):
            name = f"within {bound:g} GB" if bound else "unrestricted"
            bounded = pins.model_copy(update={"memory_gb": bound or "auto"})
            if run := attempt(
                f"run, {name}", partial(_run, size, bounded, probe, root), RUN_SECONDS
            ):
                runs[name] = run
                # The kernels are settled, so that later runs spend their time on memory alone.
                settled = {key: run["plan"][key] for key in ("precision", "attention", "loss")}
                pins = pins.model_copy(update=settled | {"tune_seconds": 0})

    check = partial(check_kernels, workload.shape, plans)
    kernels = attempt("kernels", lambda: run_isolated(check, plans[0], left())[0]) or []
    failures += [f"{row['kernel']} is wrong" for row in kernels if row["verdict"] == "wrong"]

    comparison: dict[str, Any] = {}
    if runs:
        first = next(iter(runs.values()))
        plan = Plan(**first["plan"])
        gap = max(
            abs(a - b)
            for run in runs.values()
            for a, b in zip(run["losses"], first["losses"], strict=True)
        )
        if gap > CURVE_TOLERANCE[plan.precision]:
            failures.append(f"the runs' losses differ by up to {gap:.3g}")
        alone = plan.but(processes=1)
        work = partial(baseline_tokens_per_second, workload, alone)
        baseline = attempt("baseline", lambda: run_isolated(work, alone, left())[0])
        speed, ceiling = (
            first["tokens_per_second"],
            probe.matmul_ceiling(plan.device, plan.precision, plan.processes),
        )
        devices = plan.processes if plan.device == "cuda" else 1
        comparison = {
            "largest_loss_gap": gap,
            "tokens_per_second": speed,
            "baseline_tokens_per_second": baseline and round(baseline * devices),
            "times_baseline": baseline and speed / (baseline * devices),
            "matmul_ceiling_flops": ceiling,
            "share_of_ceiling": speed * workload.shape.flops_per_token / ceiling,
        }
    return {
        "failures": failures,
        "seconds": round(time.monotonic() - started),
        "comparison": comparison,
        "kernels": kernels,
        "runs": runs,
        "probe": probe.model_dump(),
    }


def _run(size: Size, pins: HardwareConfig, probe: Probe, root: Path) -> dict[str, Any]:
    tuning = tune(size.workload, pins, probe)
    plan, settings = tuning.require_plan(), size.train.resolved(size.model)
    job = training_job(size.model, settings, plan, probe, root)
    launch(job)
    shutil.rmtree(job.run_folder)  # or the next run would resume this one
    log = (root / paths.TRAIN / "log.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in log]
    if not losses[-1] < losses[0]:
        raise LmkilnError(f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    return {
        **json.loads((root / paths.TRAIN / "metrics.json").read_bytes()),
        "plan": plan.model_dump(),
        "losses": losses,
        "trials": [trial.model_dump() for trial in tuning.trials],
    }
