"""Kernels, calls from the host, waits, peak memory and modelled time of the 124M step.

Nothing here is timed. The counts come from the null card, and the time from a model of the H100:

    python -m tests.null_card h100 python -m benchmarks.launches lfm2
"""

import argparse
import ctypes
import gc
import json
import math
from collections.abc import Callable
from typing import Any, get_args

import torch
import torch._inductor.config

from benchmarks.h100 import Clock
from lmkiln.console import say, size, table
from lmkiln.data.shards.format import TokenStream
from lmkiln.data.tokenizer.tokenizers import GPT2_PATTERN, BpeTokenizer, Tokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.discovery import discover
from lmkiln.hardware.plan import BlockKernel, HardwareConfig, Plan, Precision
from lmkiln.inference.batch import Generation
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.model.architectures import Arch
from lmkiln.model.config import ModelConfig
from lmkiln.model.transformer import Transformer
from lmkiln.optim.adamw import REFRESH_STEPS
from lmkiln.training.config import TrainConfig
from lmkiln.training.step import Trainer
from lmkiln.tuning.estimate import predict_memory
from lmkiln.tuning.options import options_for
from lmkiln.tuning.search import first_guesses
from lmkiln.tuning.workload import Workload, workload_of

STEP_TOKENS = 131_072


def workload_124m(arch: Arch) -> Workload:
    """The size of the presets: the speedruns' have the longer context."""
    context = 2048 if arch.startswith("speedrun") else 1024
    model = ModelConfig(arch=arch, layers=12, heads=6, width=768, context=context)
    return workload_of(model, TrainConfig(tokens=10**10, batch_tokens=STEP_TOKENS), 50_257)


def likeliest_plan(workload: Workload, **pins: Any) -> Plan:
    """What the tuner expects to win on this GPU."""
    options = options_for(workload, HardwareConfig(processes=1, **pins), discover())
    return next(first_guesses(workload, options))


def counted(work: Callable[[], object]) -> tuple[int, int]:
    """The launches and the waits that it makes. A graph's replay is one launch."""
    driver = ctypes.CDLL(None)
    launches, waits = (ctypes.c_long.in_dll(driver, n) for n in ("null_launches", "null_syncs"))
    launches.value = waits.value = 0
    work()
    return launches.value, waits.value


def new_trainer(workload: Workload, plan: Plan) -> Trainer:
    """cuDNN cannot start on the null card, so flash stands in for it."""
    gc.collect()
    torch.cuda.empty_cache()
    plan = plan.but(attention="flash") if plan.attention == "cudnn" else plan
    with (gpu := torch.device("cuda", 0)):
        model = Transformer(workload.shape)
    return Trainer(model, workload.settings(), plan, Rank(gpu))


def count_kernels(trainer: Trainer) -> dict[str, int]:
    """`micro_batch` includes what a step does once, such as casting the weights.

    `update` is the mean of a cycle, since the head's whitening is renewed in one step of ten.
    `waits` is their sum: the step's one wait, for the loss, comes between them.
    """
    shape = (trainer.plan.micro_batch, trainer.model.shape.context)
    tokens = torch.zeros(shape, dtype=torch.long, device=trainer.rank.device)
    trainer.draw_candidates(0, tokens)
    trainer.update(trainer.backward(tokens, tokens)[1], 1.0)  # compiles
    micro_batch, waits = counted(lambda: trainer.accumulate(tokens, tokens))
    updates = [counted(lambda: trainer.update(2.0, 1.0)) for _ in range(REFRESH_STEPS)]
    return {
        "micro_batch": micro_batch,
        "update": math.ceil(sum(launches for launches, _ in updates) / len(updates)),
        "waits": waits + sum(waited for _, waited in updates),
    }


def stepper(trainer: Trainer) -> Callable[[], None]:
    """A whole step as the loop takes it, from the batch's copy to a clipped update."""
    context = trainer.model.shape.context
    on_host = torch.zeros(trainer.settings.batch_tokens // context, context + 1, dtype=torch.long)

    def step() -> None:
        tokens = on_host.to(trainer.rank.device, non_blocking=True)
        trainer.draw_candidates(0, tokens[:, 1:])
        trainer.backward(tokens[:, :-1], tokens[:, 1:])
        trainer.update(2.0, 1.0)

    return step


def count_host_calls(trainer: Trainer) -> dict[str, int]:
    """The launches and waits of the busiest step in a cycle, and the memory that the card holds."""
    step, length = stepper(trainer), trainer.plan.micro_batch * trainer.model.shape.context + 1
    stream = TokenStream([torch.zeros(length, dtype=torch.long).numpy()])
    torch.cuda.reset_peak_memory_stats()
    for number in range(2 * REFRESH_STEPS):
        if number % REFRESH_STEPS == 0:
            trainer.validate(stream)
        step()
    return {
        "host_calls": max(sum(counted(step)) for _ in range(REFRESH_STEPS)),
        "validation_calls": sum(counted(lambda: trainer.validate(stream))),
        "peak_bytes": torch.cuda.max_memory_reserved(),
    }


def numbered_tokenizer(vocab_size: int) -> Tokenizer:
    """A tokenizer of any size, for a model with random weights."""
    ranks = {n.to_bytes(1 if n < 256 else 3): n for n in range(vocab_size - 1)}
    return BpeTokenizer(ranks, GPT2_PATTERN)


def count_decoding(workload: Workload) -> dict[str, Any]:
    """The calls from the host for a token of 1 and of 64 sequences, and the kernels in one."""
    with torch.device("cuda", 0):
        model = Transformer(workload.shape)
    decoder, found = Decoder(model, numbered_tokenizer(model.shape.vocab_size)), {}

    def count(rows: int, prompt: int) -> dict[str, int]:
        generations = [Generation([1] * prompt, 8, Sampling(0.8, 50)) for _ in range(rows)]
        for generation in generations:
            decoder.add(generation)
        calls = [sum(counted(decoder.step)) for _ in range(4)]
        decoder.scheduler.batch.graphs.reset()  # so that the next step launches every kernel
        kernels, _ = counted(decoder.step)
        while decoder.scheduler.unfinished():
            decoder.step()
        return {"host_calls": max(calls[2:]), "kernels": kernels}

    found[str(decoder.way)] = [count(1, 3), count(64, 3)]
    decoder.compile()
    with torch.compiler.set_stance("fail_on_recompile"):
        found[str(decoder.way)] = [count(1, 3), count(64, workload.shape.context // 2 + 1)]
    return found


def modelled(trainer: Trainer, attention: str) -> Clock:
    """Model a step that neither clips nor renews the whitening, as most do not."""
    clock, context = Clock(attention, trainer.model.shape.context), trainer.model.shape.context
    rows = trainer.settings.batch_tokens // context
    tokens = torch.zeros(rows, context, dtype=torch.long, device="cuda")
    clock.time(lambda: trainer.draw_candidates(0, tokens))
    clock.time(lambda: trainer.update(trainer.backward(tokens, tokens)[1], 1.0))
    return clock


def measure(
    workload: Workload, plan: Plan, model_time: bool
) -> tuple[dict[str, Any], Clock | None]:
    trainer = new_trainer(workload, plan.but(graphs=False))
    found: dict[str, Any] = count_kernels(trainer)
    clock = modelled(trainer, plan.attention) if model_time else None
    del trainer
    found |= count_host_calls(new_trainer(workload, plan))
    found["predicted_bytes"] = predict_memory(workload, plan)
    if clock:
        kinds = {kind: round(ms, 1) for kind, ms in clock.milliseconds().items()}
        found |= {
            "modelled_ms": round(1e3 * sum(clock.seconds.values()), 1),
            "modelled_kinds": kinds,
        }
    return found, clock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", choices=get_args(Arch))
    parser.add_argument("--precision", choices=get_args(Precision), default="auto")
    parser.add_argument("--block", choices=get_args(BlockKernel), default="auto")
    parser.add_argument("--uncompiled", action="store_true")
    parser.add_argument("--kernels", type=int, default=0, help="also list the costliest so many")
    parser.add_argument("--decoding", action="store_true", help="count generating instead")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not hasattr(ctypes.CDLL(None), "null_launches"):
        parser.error("only the null card counts: put `python -m tests.null_card h100` before this")
    if options.decoding:
        say(json.dumps(count_decoding(workload_124m(options.arch))))
        return
    torch._inductor.config.benchmark_kernel = True  # so that each compiled kernel states its bytes
    torch._inductor.config.triton.autotune_pointwise = False  # all tilings move the same bytes
    workload, pins = workload_124m(options.arch), {"compile": not options.uncompiled}
    plan = likeliest_plan(workload, precision=options.precision, block=options.block, **pins)
    is_modelled = torch.cuda.get_device_capability() == (9, 0) and plan.precision in ("bf16", "fp8")
    found, clock = measure(workload, plan, is_modelled)
    if options.json:
        say(json.dumps(found))
        return
    rows = [
        ("plan", str(plan)),
        ("kernels in a micro-batch", found["micro_batch"]),
        ("kernels in the update", found["update"]),
        ("waits in either", found["waits"]),
        (f"calls from the host in a step of {STEP_TOKENS:,} tokens", found["host_calls"]),
        ("calls in validating a micro-batch", found["validation_calls"]),
        (
            "peak memory",
            f"{size(found['peak_bytes'])}; predicted, {size(found['predicted_bytes'])}",
        ),
    ]
    if clock:
        rows += [("modelled ms", found["modelled_ms"]), *found["modelled_kinds"].items()]
        costliest = sorted(clock.seconds.items(), key=lambda item: -item[1])[: options.kernels]
        rows += [(f"{kind}: {name[-70:]}", f"{1e3 * s:.2f}") for (kind, name), s in costliest]
    table([(name, str(value)) for name, value in rows])


if __name__ == "__main__":
    main()
