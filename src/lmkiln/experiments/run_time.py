"""The time of a whole `lmkiln run`: its steps, and everything else that it still has to do.

Most of the rest is Python's work on one core. So it is counted in *imports*, the time that this
machine takes to import torch. The counts were measured on two cores, and rounded up.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from lmkiln.data.corpus.demo import PASSAGE_CHARACTERS, PASSAGES
from lmkiln.data.corpus.splits import VAL_BYTES_PER_TOKEN
from lmkiln.data.shards.prompts import COUNT as AUTO_PROMPTS
from lmkiln.data.task_items import read_tasks
from lmkiln.data.tasks import load_tasks
from lmkiln.data.tokenizer.sources import SAMPLE_BYTES
from lmkiln.experiments.data_size import stale_stages
from lmkiln.experiments.forecast import storage, training_seconds
from lmkiln.recipe.params import Params
from lmkiln.tuning.search import BUDGET_SECONDS, BUDGET_SHARE, TRITON_BLOCKS, compiling
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.workload import Workload
from lmkiln.workspace import paths

# In imports.
STARTS = 11.5  # the command, DVC, and the stages that every new model needs
DATA_START = 0.4  # each stage before those
TORCHRUN = 1.3  # for several ranks
PROBING, ONE_TRIAL = 4.0, 4.0  # on a machine that has not run lmkiln
COMPILING_AGAIN = 12.0  # what a trial has compiled is cached, but it is traced again
LAYER = 6e-4  # for each sampled token
WEIGHT_ON_CPU = 2e-10  # likewise
WEIGHT = 1.6e-7  # to checkpoint, store, hash, load and export it
TEXT_BYTES = {"download": 25e6, "clean": 35e6, "tokenizer": 14e6, "tokenize": 60e6}  # in one import

SLOWER_THAN_TRIAL = 1.05  # a trial gives the median step, and reads and logs nothing
DOWNLOAD_SPEED = 50e6  # bytes a second, assumed
DEVICE_USERS = 3  # train, evaluate and sample

STARTING = """
import gc, os, sys, time
gc.disable()
import torch
imported = time.monotonic()
ones = torch.ones(8, 8, device=sys.argv[1])
(ones @ ones).sum().item()
print(time.monotonic() - imported, flush=True)
os._exit(0)
"""


@dataclass(frozen=True)
class Pace:
    """The seconds that a new process takes to import torch, and then to first use its device."""

    importing: float = 2.0  # these two are assumed of a machine that is not here
    device: float = 1.5


@cache
def measure_pace(device: str) -> Pace:
    wholes, devices = [], []
    for _ in range(3):
        started = time.monotonic()
        devices.append(float(subprocess.check_output([sys.executable, "-c", STARTING, device])))
        wholes.append(time.monotonic() - started)
    on_device = statistics.median(devices)
    return Pace(statistics.median(wholes) - on_device, on_device)


@dataclass(frozen=True)
class RunTime:
    """The time of a recipe's run, for any size of model and any length."""

    params: Params
    pace: Pace
    val_tokens: int
    task_tokens: float | None = 0  # None if the tasks are yet to be fetched
    data_seconds: float = 0
    is_tuned: bool = True  # whether the run takes over trials that were made on its machine

    @property
    def fixed_parts(self) -> dict[str, float]:
        """The seconds that depend on neither the model nor the run's length."""
        starting = STARTS * self.pace.importing + DEVICE_USERS * self.pace.device
        return {"starting processes": starting, "preparing data": self.data_seconds}

    def parts(self, workload: Workload, trial: Trial) -> dict[str, float]:
        """Return the seconds of each part of the run, at the trial's speeds."""
        assert trial.val_tokens_per_second
        params, plan, shape, unit = self.params, trial.plan, workload.shape, self.pace.importing
        training = training_seconds(workload, self.val_tokens, trial, params.train.val_every)
        investment = compiling(workload, plan)
        tuning, building = 0.0, min(investment.seconds, COMPILING_AGAIN * unit) * plan.compile
        if self.is_tuned:
            training *= SLOWER_THAN_TRIAL
        else:
            budget = params.hardware.tune_seconds
            budget = min(BUDGET_SECONDS, BUDGET_SHARE * training) if budget == "auto" else budget
            tuning = PROBING * unit + max(ONE_TRIAL * unit, budget)
            building += investment.seconds * plan.compile
            building += TRITON_BLOCKS.seconds * (plan.block != "torch")
        # Evaluation is not tuned: on a CPU it is in fp32, and it is seldom compiled.
        scored = self.val_tokens + (self.task_tokens or 0)
        if params.model.init != "scratch":  # the starting model is scored too
            scored = (scored + PASSAGES * PASSAGE_CHARACTERS / VAL_BYTES_PER_TOKEN) * 2
        evaluating = scored / trial.val_tokens_per_second
        evaluating *= 1.5 if plan.compile or plan.device == "cpu" else 1
        prompts = AUTO_PROMPTS if params.sample.prompts == "auto" else len(params.sample.prompts)
        token = LAYER * shape.layers + WEIGHT_ON_CPU * shape.parameters * (plan.device == "cpu")
        finishing = prompts * params.sample.max_tokens * token + WEIGHT * shape.parameters
        parts = {"training": training, **self.fixed_parts}
        parts["starting processes"] += TORCHRUN * unit * (plan.processes > 1)
        return parts | {
            "tuning": tuning,
            "compiling": building,
            "evaluating": evaluating,
            "samples and files": finishing * unit,
        }

    def seconds(self, workload: Workload, trial: Trial) -> float:
        return sum(self.parts(workload, trial).values())


def run_time(
    params: Params, root: Path, lengths: Mapping[str, float], workload: Workload, device: str | None
) -> RunTime:
    """Find what the next run has to do. Without a `device`, it is on a machine that is not here."""
    pace, stale = measure_pace(device) if device else Pace(), stale_stages(params, root)
    text = (needs := storage(params.data, workload, root)).text_bytes
    read = {
        "download": text,
        "clean": text * params.data.cleans,
        "tokenizer": min(text, SAMPLE_BYTES) * (params.tokenizer.resolved().source == "train"),
        "tokenize": text,
    }
    imports = sum(read[stage] / TEXT_BYTES[stage] for stage in stale if stage in read)
    data_seconds = (imports + DATA_START * len(stale)) * pace.importing
    data_seconds += needs.download_bytes / DOWNLOAD_SPEED * ("download" in stale)
    task_tokens = _task_tokens(params, root, are_fetched="tasks" not in stale)
    val_tokens = sum(x.held_out_tokens(lengths[name]) for name, x in params.data.sources.items())
    return RunTime(params, pace, val_tokens, task_tokens, data_seconds, is_tuned=bool(device))


def _task_tokens(params: Params, root: Path, *, are_fetched: bool) -> float | None:
    """Estimate the tokens of the tasks, if that needs no download."""
    config = params.eval
    if are_fetched and (root / paths.TASKS).exists():
        tasks = read_tasks(root / paths.TASKS)
    elif all(file and (root / file).exists() for file in config.sources.values()):
        downloads = root / paths.DOWNLOADS
        tasks = load_tasks(config.sources, root, downloads, config.scoring, config.shots or None)
    else:
        return None
    limit = None if config.limit == "all" else config.limit
    texts = (text for task in tasks.values() for text in task.first(limit).wordings())
    return sum(map(len, texts)) / VAL_BYTES_PER_TOKEN
