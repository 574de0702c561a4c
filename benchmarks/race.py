"""The race of docs/performance.md as a workspace, for the benchmarks that run it."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from lmkiln.data.shards.batches import training_batches
from lmkiln.data.shards.format import open_stream
from lmkiln.data.shards.order import DataOrder, share
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.probe import probe
from lmkiln.model.architectures import Arch
from lmkiln.model.shape import Shape
from lmkiln.model.store import build_model
from lmkiln.pipeline.plans import training_job
from lmkiln.recipe.params_file import load_params, parse_assignments, set_params
from lmkiln.runner.workspaces import create_workspace
from lmkiln.training.job import Job
from lmkiln.training.step import Trainer
from lmkiln.workspace import dvc

CPU = Rank(torch.device("cpu"))
VAL_TOKENS = 124_631  # all that the race's shards have


def race_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("keys", metavar="KEY=VALUE", nargs="*")
    parser.add_argument("--shards", type=Path, help="a folder; a .tiktoken file in it is used")
    return parser


@contextmanager
def race_workspace(options: argparse.Namespace) -> Iterator[Path]:
    values: dict[str, object] = {"train.tokens": 1_536_000}
    if options.shards:
        ranks = next(options.shards.resolve().glob("*.tiktoken"), "gpt2")
        values |= {"data.source": str(options.shards.resolve()), "tokenizer.source": str(ranks)}
        values |= {"data.val_tokens": VAL_TOKENS}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, dvc.environment()):
        create_workspace(root := Path(folder, "race"), "demo")
        set_params(root, values | parse_assignments(options.keys))
        yield root


def run_stage(root: Path, stage: str) -> None:
    subprocess.run([*dvc.DVC, "repro", stage], cwd=root, check=True)


def race_job(root: Path, arch: Arch | None = None) -> Job:
    """Compiled, in one process and fp32, unless `hardware` has pins. It needs the shards."""
    params = load_params(root)
    model = params.model.model_copy(update={"arch": arch or params.model.arch})
    settings = params.train.resolved(model)
    pins = {key: x for key, x in params.hardware if key in Plan.model_fields and x != "auto"}
    sequences = settings.batch_tokens // model.context // pins.get("processes", 1)
    here = probe()
    plan = Plan(micro_batch=sequences, attention="strips", compile=True)
    plan = plan.but(matmul=here.cpu.matmul_libraries[0]).but(**pins)
    return training_job(model, settings, plan, here, root)


def shape_of(job: Job) -> Shape:
    tokenizer = load_tokenizer(Path(job.tokenizer))
    return job.model.shape(tokenizer.vocab_size, tokenizer.end_of_text, plugins=job.plugins)


def stepper(job: Job, rank: Rank = CPU) -> Callable[[], float]:
    """Return a function that takes the job's next step, and returns its seconds."""
    trainer = Trainer(build_model(shape_of(job), seed=0), job.train, job.plan, rank)
    stream = open_stream(Path(job.train_shards), load_tokenizer(Path(job.tokenizer)).hash)
    rows = job.train.batch_tokens // job.model.context
    order = DataOrder(stream, job.model.context, rows, seed=0)
    mine = share(rows, rank.index, rank.world_size)
    batches = training_batches(order, range(sys.maxsize), mine, rank.device)

    def step() -> float:
        batch, started = next(batches), time.perf_counter()
        trainer.update(trainer.backward(*batch)[1], 1.0)
        return time.perf_counter() - started

    return step
