"""The race's step in lmkiln and in the compiled baseline. They take turns, to share any slowdown.

The baseline runs on all cores in lmkiln's first process, so it gains from its allocator and OpenMP
settings. `hardware.precision` applies to both, and the other pins to lmkiln.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.workspaces import (
    race_job,
    race_parser,
    race_workspace,
    run_stage,
    shape_of,
    stepper,
)
from lmkiln.console import flops, say, size, table
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware import host
from lmkiln.hardware.isolation import run_isolated
from lmkiln.hardware.process import peak_bytes
from lmkiln.model.architectures import ARCHITECTURES
from lmkiln.selfcheck.speed import Baseline
from lmkiln.training.job import Job

WARM_UP, DEADLINE = 5, 3600


def baseline_stepper(job: Job, rank: Rank) -> Callable[[], float]:
    shape, threads = shape_of(job), torch.get_num_threads()
    rows = job.train.batch_tokens // shape.context
    baseline = Baseline(shape, job.plan.but(micro_batch=rows, compile=True), rank.device)

    def step() -> float:
        inputs, targets = torch.randint(shape.vocab_size, (2, rows, shape.context))
        started = time.perf_counter()
        if rank.leads:
            torch.set_num_threads(host.cores())
            baseline.step(inputs, targets, 1e-4)
            torch.set_num_threads(threads)
        seconds = time.perf_counter() - started
        rank.sum(0)  # the others sleep until here
        return seconds

    return step


def take_turns(jobs: list[Job], rounds: int, rank: Rank) -> list[list[float]]:
    """Return each round's seconds: the baseline's, then each job's."""
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit *= len(jobs)
    steps = [baseline_stepper(jobs[0], rank), *(stepper(job, rank) for job in jobs)]
    return [[step() for step in steps] for _ in range(WARM_UP + rounds)][WARM_UP:]


def step_bytes(jobs: list[Job], rank: Rank) -> list[int]:
    """Return the peak of what each step allocates, beside the weights and the optimizer's state."""
    steps = [baseline_stepper(jobs[0], rank), *(stepper(job, rank) for job in jobs)]
    torch._dynamo.config.recompile_limit *= len(jobs)
    for step in steps * 2:
        step()
    return [peak_bytes(rank.device, step, ()) for step in steps]


def time_steps(jobs: list[Job], rounds: int) -> list[list[float]]:
    return run_isolated(partial(take_turns, jobs, rounds), jobs[0].plan, DEADLINE)[0]


def main() -> None:
    parser = race_parser(__doc__)
    parser.add_argument("--arch", action="append", choices=ARCHITECTURES, help="may be repeated")
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    with race_workspace(options) as root:
        run_stage(root, "tokenize")
        jobs = [race_job(root, arch) for arch in options.arch or [None]]
        rounds = time_steps(jobs, options.rounds)
        peaks = run_isolated(partial(step_bytes, jobs), jobs[0].plan, DEADLINE)[0]
        shapes = [shape_of(job) for job in (race_job(root, "gpt2"), *jobs)]
    say(f"Plan: {jobs[0].plan}. Matmul ceiling: {flops(jobs[0].matmul_ceiling)}.")
    rows = [["", "ms a step", "speed: median", "quartiles", "of ceiling", "a step allocates"]]
    for column, shape in enumerate(shapes):
        seconds = statistics.median(taken[column] for taken in rounds)
        low, median, high = statistics.quantiles(taken[0] / taken[column] for taken in rounds)
        used = shape.flops_per_token * jobs[0].train.batch_tokens / seconds / jobs[0].matmul_ceiling
        name = shape.arch if column else "baseline, compiled"
        quartiles = f"{low:.2f} to {high:.2f}"
        rows.append([name, f"{seconds * 1000:.0f}", f"{median:.2f}", quartiles, f"{used:.0%}"])
        rows[-1].append(size(peaks[column]))
    table(rows)


if __name__ == "__main__":
    main()
