"""lmkiln's train stage against transformers' GPT-2, in turn, on the same shards and machine.

With no arguments it uses the demo's text. The shape and length are those of the race in
docs/performance.md; KEY=VALUE changes them.
"""

import json
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks.workspaces import race_parser, race_workspace, run_stage
from lmkiln.console import flops, say, size, table
from lmkiln.data.shards.batches import training_batches
from lmkiln.data.shards.format import open_stream
from lmkiln.data.shards.order import DataOrder
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.files import read_versioned
from lmkiln.hardware.discovery import discover, measure
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import process_peak_bytes
from lmkiln.recipe.params_file import set_params
from lmkiln.selfcheck.speed import Baseline
from lmkiln.training.config import TrainConfig
from lmkiln.training.results import WARM_UP_STEPS
from lmkiln.tuning.tune import read_tuning
from lmkiln.tuning.workload import VERSION, Workload
from lmkiln.workspace import paths

SHORT_RUNS = (12, 10, 9, 8, 6, 4, 2)  # divide the steps; each run has its own schedule


@dataclass
class Curve:
    seconds: list[float]  # of each step
    losses: list[float]
    memory: float  # the peak of all its processes
    val_loss: float | None = None

    @property
    def step_seconds(self) -> float:
        return statistics.fmean(self.seconds[WARM_UP_STEPS:])

    @property
    def start_up(self) -> float:
        """Compilation, and first allocations."""
        return sum(self.seconds[:WARM_UP_STEPS]) - WARM_UP_STEPS * self.step_seconds


def read_workload(path: Path) -> Workload:
    return Workload(**read_versioned(path, VERSION))


def run_lmkiln(root: Path) -> Curve:
    run_stage(root, "train")
    log = list(map(json.loads, (root / paths.TRAIN / "log.jsonl").read_text().splitlines()))
    metrics = json.loads((root / paths.TRAIN / "metrics.json").read_bytes())
    batch, plan = read_workload(root / paths.WORKLOAD).batch_tokens, read_tuning(root / paths.PLAN)
    return Curve(
        [batch / row["tokens_per_second"] for row in log],
        [row["loss"] for row in log],
        metrics["peak_memory_gb"] * 2**30 * plan.require_plan().processes,
        metrics["val_loss"],
    )


def run_baseline(root: Path, plan: Plan, steps: int | None) -> Curve:
    workload, device = read_workload(root / paths.WORKLOAD), torch.device(plan.device)
    shape, steps = workload.shape, min(steps or workload.steps, workload.steps)
    config = TrainConfig(
        tokens=workload.tokens, batch_tokens=workload.batch_tokens, optimizer="adamw"
    )
    settings = config.resolved(shape.model_copy(update={"arch": "gpt2"}))
    stream = open_stream(root / paths.TRAIN_SHARDS, load_tokenizer(root / paths.TOKENIZER).hash)
    order = DataOrder(stream, shape.context, workload.sequences, seed=0)
    batches = training_batches(order, range(steps), range(workload.sequences), device)
    torch.manual_seed(0)
    baseline, curve = Baseline(shape, plan, device), Curve([], [], 0)
    for step in range(steps):
        started = time.perf_counter()
        lr = settings.lr * settings.lr_factor(step)
        curve.losses.append(baseline.step(*next(batches), lr).item())
        curve.seconds.append(time.perf_counter() - started)
    curve.memory = process_peak_bytes(device)
    return curve


def baseline_apart(root: Path, plan: Plan, steps: int | None) -> Curve:
    """In a new process, so that its memory is its own. On a CPU it takes whole steps."""
    if plan.device == "cpu":
        plan = plan.but(micro_batch=read_workload(root / paths.WORKLOAD).sequences)
    while True:
        try:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                return pool.submit(run_baseline, root, plan, steps).result()
        except torch.OutOfMemoryError:
            if plan.micro_batch == 1:
                raise
            plan = plan.but(micro_batch=plan.micro_batch // 2)
            say(f"The baseline ran out of memory, and takes {plan.micro_batch} sequences at once.")


def time_to(root: Path, plan: Plan, loss: float, whole: Curve) -> Curve | None:
    """The shortest run, on the same plan, that ends at that validation loss or below."""
    batch = read_workload(root / paths.WORKLOAD).batch_tokens
    keys = ("processes", "micro_batch", "precision", "attention", "loss", "matmul", "compile")
    set_params(root, {f"hardware.{key}": getattr(plan, key) for key in keys})
    for divisor in SHORT_RUNS:
        set_params(root, {"train.tokens": max(3, round(len(whole.seconds) / divisor)) * batch})
        if ((short := run_lmkiln(root)).val_loss or loss) <= loss:
            return short
    return whole if (whole.val_loss or loss) <= loss else None


def plot(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        elapsed = torch.tensor(curve.seconds).cumsum(0) - curve.start_up
        smoothed = [
            statistics.fmean(curve.losses[max(0, n - 9) : n + 1]) for n in range(len(elapsed))
        ]
        axes.plot(elapsed.tolist(), smoothed, label=name, linewidth=1)
    axes.set(xlabel="seconds, without compilation", ylabel="training loss, mean of 10 steps")
    axes.legend(frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = race_parser(__doc__)
    parser.add_argument("--loss", type=float, help="to reach; default: where the baseline ends")
    parser.add_argument("--plot", type=Path, default=Path("bench.png"))
    options = parser.parse_args()
    with race_workspace(options) as root:
        curves = {"lmkiln": (ours := run_lmkiln(root))}
        plan, workload = (
            read_tuning(root / paths.PLAN).require_plan(),
            read_workload(root / paths.WORKLOAD),
        )
        curves["baseline"] = eager = baseline_apart(root, plan.but(compile=False), None)
        curves["baseline, compiled"] = baseline_apart(root, plan.but(compile=True), 100)
        ceiling = measure(discover()).matmul_ceiling(plan.device, plan.precision, plan.processes)
        loss = options.loss or statistics.fmean(eager.losses[-20:])
        short = time_to(root, plan, loss, ours)
    say(f"\nPlan: {plan}. Matmul ceiling: {flops(ceiling)}. The baseline uses one device.")
    rows = [["", "tokens/s", "ratio", "of ceiling", "peak memory", "ratio", "start-up"]]
    for name, curve in curves.items():
        speed = workload.batch_tokens / curve.step_seconds
        rows.append(
            [
                *(name, f"{speed:,.0f}", f"{eager.step_seconds / curve.step_seconds:.2f}"),
                f"{speed * workload.shape.flops_per_token / ceiling:.0%}",
                *(size(curve.memory), f"{curve.memory / eager.memory:.2f}"),
                f"{curve.start_up:.0f} s",
            ]
        )
    table(rows)
    say(f"Validation loss after {workload.tokens:,} tokens: {ours.val_loss:.3f}")
    if short is None:
        say(f"lmkiln does not reach a validation loss of {loss:.2f}.")
    else:
        seconds, theirs = (len(curve.seconds) * curve.step_seconds for curve in (short, eager))
        say(
            f"Time to {loss:.2f}: {seconds:.1f} s ({len(short.seconds)} steps, ending at "
            f"{short.val_loss:.3f}), {seconds / theirs:.3f} of the baseline's {theirs:.0f} s."
        )
        curves["lmkiln, short run"] = short
    plot(curves, options.plot)
    say(f"The curves are in {options.plot}.")


if __name__ == "__main__":
    main()
