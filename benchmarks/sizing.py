"""Size the race for some budgets, and compare each run with other sizes that get the same time.

The other sizes' tokens follow from their speed beside the chosen one's, taken step by step in turn.
"""

import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.workspaces import CPU, race_job, race_parser, race_workspace, stepper
from lmkiln.console import say, table
from lmkiln.experiments.sizing import Size, ladder
from lmkiln.hardware.host import cores
from lmkiln.recipe.params_file import load_params
from lmkiln.training.job import Job
from lmkiln.training.loop import train
from lmkiln.tuning.tune import read_tuning
from lmkiln.workspace import paths

TURNS = 40


def other_sizes(chosen: Size) -> list[Size]:
    """Return the ladder's neighbours, and then a deeper and a shallower model."""
    index = ladder().index(chosen)
    smaller, larger = ladder()[index - 1], ladder()[index + 1]
    return [smaller, larger, Size(smaller.width, 2 * chosen.layers), Size(chosen.width, 1)]


def job_of(root: Path, size: Size, tokens: int) -> Job:
    params, folder = load_params(root), root / f"{size.layers}x{size.width}"
    model = size.of(params.model)
    settings = params.train.model_copy(update={"tokens": tokens, "adam_lr": "auto"})
    plan = read_tuning(root / paths.PLAN).require_plan().but(processes=1)
    outputs = {key: str(folder / key) for key in ("run_folder", "model_out", "train_out")}
    own = {"model": model, "train": settings.resolved(model), "plan": plan}
    return race_job(root).model_copy(update=own | outputs)


def final_loss(job: Job) -> float:
    torch.set_num_threads(1)
    train(job, CPU)
    return float(json.loads(Path(job.train_out, "metrics.json").read_bytes())["val_loss"])


def compare(root: Path, minutes: float, others: int) -> None:
    subprocess.run(
        [sys.executable, "-m", "lmkiln", "size", f"--time={minutes}m"], cwd=root, check=True
    )
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "lmkiln", "run"], cwd=root, check=True)
    seconds, params = time.monotonic() - started, load_params(root)
    metrics = json.loads((root / paths.TRAIN / "metrics.json").read_bytes())

    chosen, tokens = Size(params.model.width, params.model.layers), params.train.tokens
    sizes = other_sizes(chosen)[:others]
    steps = [stepper(job_of(root, size, tokens)) for size in (chosen, *sizes)]
    turns = [[step() for step in steps] for _ in range(TURNS)]
    ratios = (statistics.median(turn[0] / turn[n] for turn in turns) for n in range(1, len(steps)))
    jobs = [job_of(root, size, int(tokens * x)) for size, x in zip(sizes, ratios, strict=True)]
    with ProcessPoolExecutor(cores(), get_context("spawn")) as pool:
        losses = list(pool.map(final_loss, jobs))

    say(f"\n{minutes:g} min: the run took {seconds:.0f} s, of which steps {metrics['seconds']} s.")
    rows = [(chosen, tokens, metrics["val_loss"])]
    rows += zip(sizes, (job.train.tokens for job in jobs), losses, strict=True)
    table([(f"{x.layers} x {x.width}", f"{n:,} tokens", f"{loss:.3f}") for x, n, loss in rows])


def main() -> None:
    parser = race_parser(__doc__)
    parser.add_argument("--minutes", type=float, nargs="+", default=[1, 3, 10])
    parser.add_argument("--others", type=int, default=4, help="sizes to compare with, up to 4")
    options = parser.parse_args()
    for minutes in options.minutes:
        with race_workspace(options) as root:
            compare(root, minutes, options.others)


if __name__ == "__main__":
    main()
