"""Kernel launches, waits for the device and peak memory of the compiled 124M step.

These are counts, not timings. They come from the null card:

    python -m tests.null_card 4090 python -m benchmarks.launches modern
"""

import argparse
import ctypes
import json
import math
from collections.abc import Callable
from typing import get_args

import torch

from lmkiln.console import say, size, table
from lmkiln.data.shards.format import TokenStream
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.config import HardwareConfig, Precision
from lmkiln.hardware.discovery import discover
from lmkiln.hardware.plan import Plan
from lmkiln.model.architectures import Arch
from lmkiln.model.config import ModelConfig
from lmkiln.model.transformer import Transformer
from lmkiln.optim.whitened import REFRESH_STEPS
from lmkiln.training.config import TrainConfig
from lmkiln.training.step import Trainer
from lmkiln.tuning.estimate import predict_memory
from lmkiln.tuning.options import options_for
from lmkiln.tuning.search import first_guesses
from lmkiln.tuning.workload import Workload, workload_of

MICRO_BATCH_TOKENS = 16_384


def workload_124m(arch: Arch) -> Workload:
    """The size of the presets: the speedruns' have the longer context."""
    context = 2048 if arch.startswith("speedrun") else 1024
    model = ModelConfig(arch=arch, layers=12, heads=6, width=768, context=context)
    return workload_of(model, TrainConfig(tokens=10**10, batch_tokens=2**19), 50_257)


def likeliest_plan(workload: Workload, precision: Precision | None = None) -> Plan:
    """What the tuner would try first on this GPU."""
    pins = HardwareConfig(
        processes=1,
        precision=precision or "auto",
        compile=True,
        micro_batch=MICRO_BATCH_TOKENS // workload.shape.context,
    )
    return next(first_guesses(workload, options_for(workload, pins, discover())))


def counted(work: Callable[[], object]) -> tuple[int, int]:
    """The launches and the waits that it makes."""
    driver = ctypes.CDLL(None)
    launches, waits = (ctypes.c_long.in_dll(driver, n) for n in ("null_launches", "null_syncs"))
    launches.value = waits.value = 0
    work()
    return launches.value, waits.value


def new_trainer(workload: Workload, plan: Plan) -> Trainer:
    with (gpu := torch.device("cuda", 0)):
        return Trainer(Transformer(workload.shape), workload.settings(), plan, Rank(gpu))


def count_step(trainer: Trainer) -> dict[str, int]:
    """`micro_batch` includes what a step does once, such as casting the weights.

    `update` is the mean of a cycle, since the head's whitening is renewed in one step of ten.
    `waits` is their sum: the step's one wait, for the loss, comes between them.
    """
    shape = (trainer.plan.micro_batch, trainer.model.shape.context)
    tokens = torch.zeros(shape, dtype=torch.long, device=trainer.rank.device)
    trainer.update(trainer.backward(tokens, tokens)[1], 1.0)  # compiles
    torch.cuda.reset_peak_memory_stats()
    micro_batch, waits = counted(lambda: trainer.accumulate(tokens, tokens))
    updates = [counted(lambda: trainer.update(2.0, 1.0)) for _ in range(REFRESH_STEPS)]
    return {
        "micro_batch": micro_batch,
        "update": math.ceil(sum(launches for launches, _ in updates) / len(updates)),
        "waits": waits + sum(waited for _, waited in updates),
    }


def count_validation(trainer: Trainer) -> int:
    """Launches for one micro-batch."""
    length = trainer.plan.micro_batch * trainer.model.shape.context + 1
    stream = TokenStream([torch.zeros(length, dtype=torch.long).numpy()])
    trainer.validate(stream)  # compiles
    return counted(lambda: trainer.validate(stream))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", choices=get_args(Arch))
    parser.add_argument("--precision", choices=get_args(Precision), help="default: the GPU's best")
    parser.add_argument("--json", action="store_true", help="print {micro_batch, update, waits}")
    options = parser.parse_args()
    if not hasattr(ctypes.CDLL(None), "null_launches"):
        parser.error("only the null card counts: put `python -m tests.null_card 4090` before this")
    workload = workload_124m(options.arch)
    trainer = new_trainer(workload, plan := likeliest_plan(workload, options.precision))
    counts = count_step(trainer)
    if options.json:
        say(json.dumps(counts))
        return
    peak = torch.cuda.max_memory_allocated()
    table(
        [
            ("plan", str(plan)),
            ("launches in a micro-batch", str(counts["micro_batch"])),
            ("launches in the update", str(counts["update"])),
            ("launches in validating a micro-batch", str(count_validation(trainer))),
            ("waits", str(counts["waits"])),
            ("peak memory", f"{size(peak)}; predicted, {size(predict_memory(workload, plan))}"),
        ]
    )


if __name__ == "__main__":
    main()
