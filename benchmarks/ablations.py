"""What each architecture and each of its parts is worth: the race, with one thing changed.

Each variant trains on one core of the CPU. With no arguments it uses the demo's text.
"""

import contextlib
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, get_args
from unittest.mock import patch

import torch

from benchmarks.workspaces import CPU, race_job, race_parser, race_workspace, run_stage, stepper
from lmkiln.console import say, table
from lmkiln.hardware import host
from lmkiln.hardware.process import keep_freed_memory
from lmkiln.model.architectures import ARCHITECTURES, Arch
from lmkiln.optim.adamw import AdamW
from lmkiln.optim.muon import Muon
from lmkiln.training import optimizer
from lmkiln.training.job import Job
from lmkiln.training.loop import train

TIMED_ROUNDS = 15
Change = Callable[[], AbstractContextManager[object]]


def unit_gain() -> AbstractContextManager[object]:
    return patch("lmkiln.model.transformer.FAN_IN_GAIN", 1.0)


def random_start() -> AbstractContextManager[object]:
    return patch("lmkiln.model.config.ModelConfig._starts_copying", return_value=False)


def one_adam_rate() -> AbstractContextManager[object]:
    return patch.object(optimizer, "TABLE_RATE", 1)


@contextlib.contextmanager
def plain_muon() -> Iterator[None]:
    def unsplit(matrices: Iterable[torch.Tensor], *arguments: Any) -> Muon:
        return Muon(dict.fromkeys(matrices, ()), *arguments)

    with patch("lmkiln.optim.muon._normalise_neurons"), patch.object(optimizer, "Muon", unsplit):
        yield


def plain_head() -> AbstractContextManager[object]:
    return patch(
        "lmkiln.training.optimizer.WhitenedAdam",
        lambda head, lr, betas, _: AdamW([head], lr / optimizer.TABLE_RATE, betas, 0.0),
    )


def without(part: str, arch: Arch) -> Change:
    changed = {arch: replace(ARCHITECTURES[arch], **{part: False})}  # type: ignore[arg-type]
    return lambda: patch.dict(ARCHITECTURES, changed)


@dataclass(frozen=True)
class Variant:
    arch: Arch = "modern"
    changes: tuple[Change, ...] = ()
    train: dict[str, float] = field(default_factory=dict)


CUSTOMARY = {"lr": 0.015, "beta1": 0.8, "beta2": 0.95, "decay": 0.6, "final_lr": 0.0}
PARTS: dict[Arch, tuple[str, ...]] = {
    "speedrun": ("value_embeddings", "skips", "documents", "windows"),
    "speedrun2": ("token_shift", "key_shift", "keys_as_queries", "bigrams"),
    "speedrun3": ("ngrams",),
}
VARIANTS = {
    "customary": Variant(
        "modern",
        (unit_gain, one_adam_rate, plain_muon, plain_head),
        CUSTOMARY,
    ),
    "no-copy-start": Variant("lfm2", (random_start,)),
    "plain-muon": Variant("modern", (plain_muon,)),
    "plain-head": Variant("modern", (plain_head,)),
    **{arch: Variant(arch) for arch in get_args(Arch)},
    **{
        f"no-{part.replace('_', '-')}": Variant(arch, (without(part, arch),))
        for arch, parts in PARTS.items()
        for part in parts
    },
}


def job_of(root: Path, variant: Variant) -> Job:
    job = race_job(root, variant.arch)
    return job.model_copy(update={"train": job.train.model_copy(update=variant.train)})


@contextlib.contextmanager
def changed(name: str) -> Iterator[None]:
    with ExitStack() as stack:
        for change in VARIANTS[name].changes:
            stack.enter_context(change())
        yield


def step_ratio(jobs: dict[str, Job], name: str, reference: str) -> float:
    """Return how much longer its steps take. They take turns, to share any slowdown."""
    steps, seconds = {}, {key: list[float]() for key in (name, reference)}
    for _ in range(TIMED_ROUNDS):
        for key in seconds:
            with changed(key):
                if key not in steps:
                    steps[key] = stepper(jobs[key])
                started = time.process_time()
                steps[key]()
                seconds[key].append(time.process_time() - started)
    return statistics.median(a / b for a, b in zip(seconds[name], seconds[reference], strict=True))


def result(jobs: dict[str, Job], time_of: str | None, name: str) -> list[str]:
    """Train a variant, and return its row of the table."""
    keep_freed_memory()
    torch.set_num_threads(1)
    job, ratio = jobs[name], step_ratio(jobs, name, time_of) if time_of and time_of != name else 1
    settings = job.train.model_copy(update={"tokens": int(job.train.tokens / ratio)})
    with changed(name), tempfile.TemporaryDirectory() as out:
        folders = {key: str(Path(out, key)) for key in ("run_folder", "model_out", "train_out")}
        with contextlib.redirect_stdout(io.StringIO()):
            train(job.model_copy(update=folders | {"train": settings}), CPU)
        loss = json.loads(Path(out, "train_out/metrics.json").read_bytes())["val_loss"]
    return [name, str(settings.steps), f"{loss:.3f}"]


def main() -> None:
    parser = race_parser(__doc__)
    parser.add_argument("--only", action="append", choices=VARIANTS, help="may be repeated")
    parser.add_argument("--time-of", choices=VARIANTS, help="give each this one's time, not steps")
    options = parser.parse_args()
    with race_workspace(options) as root:
        run_stage(root, "tokenize")
        jobs = {name: job_of(root, variant) for name, variant in VARIANTS.items()}
        rows = [["variant", "steps", "validation loss"]]
        with ProcessPoolExecutor(host.cores(), get_context("spawn"), max_tasks_per_child=1) as pool:
            for row in pool.map(partial(result, jobs, options.time_of), options.only or VARIANTS):
                rows.append(row)
                say(" ".join(row))
    table(rows)


if __name__ == "__main__":
    main()
