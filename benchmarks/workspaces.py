"""The races of docs/performance.md as workspaces, for the benchmarks that run them."""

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

from benchmarks.code_corpus import write_corpus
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


def _code_form(
    layers: int, heads: int, width: int, context: int, vocabulary: int, tokens: int, batch: int
) -> dict[str, object]:
    model = {"layers": layers, "heads": heads, "width": width, "context": context}
    return {f"model.{key}": value for key, value in model.items()} | {
        "data.tokens": 5 * tokens,
        "data.dedup": "near",
        "tokenizer.vocab_size": vocabulary,
        "train.tokens": tokens,
        "train.batch_tokens": batch,
    }


FORMS: dict[str, dict[str, object]] = {
    "tiny": {"model.layers": 4, "train.tokens": 1_536_000},
    "cpu": _code_form(4, 2, 128, 512, 4096, 6_000_000, 4096),
    "gpu-a": _code_form(6, 3, 384, 1024, 32_768, 50_000_000, 65_536),
    "gpu-b": _code_form(6, 3, 384, 1024, 16_384, 32_000_000, 32_768),
}


def race_parser(description: str | None, form: str = "tiny") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("keys", metavar="KEY=VALUE", nargs="*")
    parser.add_argument("--form", choices=FORMS, default=form, help=f"default: {form}")
    parser.add_argument("--shards", type=Path, help="a folder; a .tiktoken file in it is used")
    return parser


@contextmanager
def race_workspace(options: argparse.Namespace) -> Iterator[Path]:
    """The tiny form has the demo's text, and the others have code, unless shards are given."""
    values, given = dict(FORMS[options.form]), parse_assignments(options.keys)
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, dvc.environment()):
        if options.shards:
            ranks = next(options.shards.resolve().glob("*.tiktoken"), "gpt2")
            values |= {"data.source": str(options.shards.resolve()), "tokenizer.source": str(ranks)}
            values |= {"data.val_tokens": VAL_TOKENS, "data.tokens": "all", "data.dedup": "exact"}
        elif options.form != "tiny" and "data.source" not in given:
            train, val = write_corpus(Path(folder))
            values |= {"data.source": str(train), "data.val_source": str(val)}
        create_workspace(root := Path(folder, "race"), "demo")
        set_params(root, values | given)
        yield root


def run_stage(root: Path, stage: str) -> None:
    subprocess.run([*dvc.DVC, "repro", stage], cwd=root, check=True)


def race_job(root: Path, arch: Arch | None = None) -> Job:
    """Compiled, in one process and fp32, unless `hardware` has pins. It needs the shards."""
    params = load_params(root)
    model = params.model.model_copy(update={"arch": arch or params.model.arch})
    model = params.train.model_for(model)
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
        trainer.draw_candidates(0, batch[1])
        trainer.update(trainer.backward(*batch)[1], 1.0)
        return time.perf_counter() - started

    return step
