"""How much of its speed lmkiln keeps when another program takes one of the cores, in mid-run.

Each way of waiting for OpenMP's threads has a process, and they take turns.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.workspaces import (
    race_job,
    race_parser,
    race_workspace,
    run_stage,
    shape_of,
    stepper,
)
from lmkiln.console import table
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.hardware.process import keep_freed_memory
from lmkiln.inference.batch import Generation
from lmkiln.inference.decoding import Decoder
from lmkiln.model.protocol import token_losses
from lmkiln.model.store import build_model
from lmkiln.training.job import Job

WAITS = {
    "OpenMP's default": {"GOMP_SPINCOUNT": "300000"},
    "lmkiln's": {},
    "passive": {"GOMP_SPINCOUNT": "0"},
}
IDLE_ROUNDS, BUSY_ROUNDS, REST = 15, 5, 0.05  # after a rest, the last turn's threads are asleep
WORK: dict[str, Callable[[], object]] = {}


def prepare(job: Job) -> None:
    keep_freed_memory()
    model = build_model(shape_of(job), seed=0)
    tokens = torch.randint(model.shape.vocab_size, (2, job.plan.micro_batch, model.shape.context))
    WORK["training"] = stepper(job)
    WORK["evaluation"] = lambda: token_losses(model, *tokens)
    decoder = Decoder(model, load_tokenizer(Path(job.tokenizer)))
    WORK["generation"] = lambda: decoder.run([Generation([0], 32)])
    for work in WORK.values():
        work()


def seconds_for(name: str) -> float:
    time.sleep(REST)
    started = time.perf_counter()
    WORK[name]()
    return time.perf_counter() - started


def main() -> None:
    options = race_parser(__doc__).parse_args()
    with race_workspace(options) as root, ExitStack() as stack:
        run_stage(root, "tokenize")
        job, pools = race_job(root), []
        for variables in WAITS.values():
            pools.append(stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))))
            with patch.dict(os.environ, variables):
                pools[-1].submit(prepare, job).result()

        def turns(name: str, rounds: int) -> list[list[float]]:
            return [
                [pool.submit(seconds_for, name).result() for pool in pools] for _ in range(rounds)
            ]

        rows = [["speed, of the default's when idle", *(f"{wait}: idle, busy" for wait in WAITS)]]
        for name in ("training", "evaluation", "generation"):
            idle = turns(name, IDLE_ROUNDS)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as program:
                try:
                    busy = turns(name, BUSY_ROUNDS)
                finally:
                    program.kill()
            rows.append([name])
            for n in range(len(pools)):
                alone = statistics.median(taken[0] / taken[n] for taken in idle)
                usual = statistics.median(taken[0] for taken in idle)
                beside = usual / statistics.fmean(taken[n] for taken in busy)
                rows[-1].append(f"{alone:.2f}, {beside:.2f}")
    table(rows)


if __name__ == "__main__":
    main()
