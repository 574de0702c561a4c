"""The time in which each architecture reaches a validation loss, beside the compiled baseline's.

A run is the real train stage, from a cold compiler cache, with a schedule of its own length. One
that just misses the loss is repeated with more steps. The ratio comes from steps that take turns.
"""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.turns import time_steps
from benchmarks.workspaces import race_job, race_parser, race_workspace, run_stage
from lmkiln.console import say, table
from lmkiln.model.architectures import Arch
from lmkiln.training.job import Job
from lmkiln.training.launch import launch

FIRST_STEPS: dict[Arch, int] = {
    "speedrun2": 280,
    "lfm2": 565,
    "speedrun": 580,
    "modern": 660,
    "llama": 790,
    "gpt2": 750,
}
GROWTH, WITHIN_REACH, ROUNDS = 1.04, 0.05, 40


def run(job: Job, steps: int) -> tuple[float, float]:
    """Return the validation loss, and the seconds from launch to the stored model."""
    settings = job.train.model_copy(update={"tokens": steps * job.train.batch_tokens})
    with tempfile.TemporaryDirectory() as out, patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=out):
        folders = {key: str(Path(out, key)) for key in ("run_folder", "model_out", "train_out")}
        started = time.perf_counter()
        launch(job.model_copy(update=folders | {"train": settings}))
        seconds = time.perf_counter() - started
        return json.loads(Path(out, "train_out/metrics.json").read_bytes())["val_loss"], seconds


def main() -> None:
    parser = race_parser(__doc__)
    parser.add_argument("--loss", type=float, default=4.71, help="default: nanochat's on the race")
    parser.add_argument("--arch", action="append", choices=FIRST_STEPS, help="may be repeated")
    options = parser.parse_args()
    rows = [["", "steps", "loss", "wall time", "a step's speed", "steps' time, of the baseline's"]]
    with race_workspace(options) as root:
        run_stage(root, "tokenize")
        jobs = {arch: race_job(root, arch) for arch in options.arch or FIRST_STEPS}
        rounds = time_steps(list(jobs.values()), ROUNDS)
        for column, (arch, job) in enumerate(jobs.items(), start=1):
            steps, speed = FIRST_STEPS[arch], statistics.median(t[0] / t[column] for t in rounds)
            while 0 < (found := run(job, steps))[0] - options.loss < WITHIN_REACH:
                steps = round(GROWTH * steps)
            share = steps / speed / job.train.steps
            figures = f"{found[0]:.3f}", f"{found[1]:.0f} s", f"{speed:.2f}", f"{share:.2f}"
            rows.append([arch, str(steps), *figures])
            say(" ".join(rows[-1]))
    table(rows)
    seconds = job.train.steps * statistics.median(taken[0] for taken in rounds)
    say(f"Plan: {job.plan}. The baseline's {job.train.steps} steps take {seconds:.0f} s.")


if __name__ == "__main__":
    main()
