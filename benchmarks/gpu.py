"""Training and generating speed on a GPU, beside transformers' GPT-2 in the same run.

Every case is first compiled, side by side in processes of its own. Then each is timed alone.
"""

import argparse
import gc
import json
import multiprocessing
import re
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.launches import numbered_tokenizer
from lmkiln.console import count, say, size, table
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.discovery import discover
from lmkiln.hardware.plan import HardwareConfig, Plan
from lmkiln.hardware.process import (
    DTYPES,
    is_out_of_memory,
    process_peak_bytes,
    seconds_each,
    use_compiler_cache,
)
from lmkiln.inference.batch import Generation
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.model.config import ModelConfig
from lmkiln.model.transformer import Transformer
from lmkiln.selfcheck.speed import Baseline, kernel_times
from lmkiln.training.config import TrainConfig
from lmkiln.tuning.options import options_for
from lmkiln.tuning.search import first_guesses
from lmkiln.tuning.verify import FixedTrainer
from lmkiln.tuning.workload import Workload, workload_of

WARM_UP_STEPS, NEW_TOKENS = 12, 200  # the eleventh step captures the last graph
BASELINE = "transformers' GPT-2, compiled"
Row = dict[str, Any]

# What the names of each kind of kernel have in them. The first kind to match is taken.
KINDS = {
    "attention": "flash|fmha|sdpa|triton_tem.*flex_attention",
    "matmul": "gemm|nvjet|xmma|cutlass|mlp_matmul|^aten::(add|b|badd)?b?mm",
    "loss": "cross_entropy_rows",
    "elementwise": "^(triton_|norm_|convolution$|activation$|turn_heads|mix_values)",
    "other": "",
}


def kind_of(kernel: str) -> str:
    """Return a kernel's kind. The compiler names one for its neighbours too, such as attention."""
    if re.match("triton_(poi|per|red)", kernel):
        return "elementwise"
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel))


def workload(vocab: int, batch: int, lora_rank: int = 0, **keys: Any) -> Workload:
    train = TrainConfig(tokens=10**10, batch_tokens=batch)
    model = ModelConfig.model_validate({"arch": "lfm2", "context": 1024} | keys)
    found = workload_of(model, train, vocab)
    shape = found.shape.model_copy(update={"lora_rank": lora_rank})
    return found.model_copy(update={"shape": shape})


@dataclass(frozen=True)
class Case:
    model: str
    way: str
    workload: Workload
    pins: dict[str, Any] = field(default_factory=dict)

    def plan(self) -> Plan:
        """Return the tuner's first guess for a long run, under the pins."""
        pins = HardwareConfig(processes=1, **self.pins)
        return next(first_guesses(self.workload, options_for(self.workload, pins, discover())))


def gpu_cases() -> list[Case]:
    size_124m = partial(workload, 50_257, 2**17, layers=12, heads=6, width=768)
    qwen: Row = {
        "arch": "qwen3",
        "kv_heads": 8,
        "head_size": 128,
        "mlp_width": 3072,
        "tied_head": True,
    }
    adapters = workload(151_936, 2**15, 16, layers=28, heads=16, width=1024, **qwen)
    small = {
        "The demo, 1.5M": workload(4096, 2048, layers=2, heads=2, width=128, context=256),
        "5 x 320, 9M": workload(4096, 2**14, layers=5, heads=5, width=320, context=256),
        "6 x 384": workload(2**15, 2**16, layers=6, heads=3, width=384),
    }
    ways: dict[str, dict[str, Any]] = {
        "plain": {"block": "torch", "compile": False, "graphs": False},
        "replayed": {"block": "torch", "compile": False},
        "compiled": {"block": "torch", "compile": True, "graphs": False},
        "compiled, replayed": {"block": "torch", "compile": True},
        "Triton's blocks, replayed": {"compile": False},
        BASELINE: {"compile": True},
    }
    return [
        Case("124M", BASELINE, size_124m(), {"compile": True, "micro_batch": 16}),
        Case("124M", "lfm2", size_124m()),
        Case("124M", "lfm2, cuBLAS in the MLP", size_124m(), {"block": "triton"}),
        Case("124M", "lfm2, compiled blocks", size_124m(), {"block": "torch"}),
        Case("124M", "speedrun3", size_124m(arch="speedrun3", context=2048)),
        *(
            Case(name, way, each, pins)
            for name, each in small.items()
            for way, pins in ways.items()
        ),
        Case("Qwen3-0.6B", "adapters of rank 16", adapters),
    ]


def rehearsal_cases() -> list[Case]:
    tiny = workload(300, 512, layers=2, heads=2, width=64, context=64)
    return [Case("tiny", way, tiny, {"compile": False}) for way in (BASELINE, "lfm2")]


def random_model(case: Case, device: torch.device) -> Transformer:
    with device:
        model = Transformer(case.workload.shape)
    for weight in model.parameters():  # zeros would draw less power, and so run faster
        weight.data.add_(torch.randn_like(weight), alpha=0.02)
    return model


def stepper(case: Case, plan: Plan, rank: Rank) -> Callable[[], object]:
    work, shape = case.workload, case.workload.shape
    tokens = torch.randint(shape.vocab_size, (2, work.sequences, shape.context)).to(rank.device)
    if case.way == BASELINE:
        return partial(Baseline(shape, plan, rank.device).step, tokens[0], tokens[1], 1e-5)
    tokens[0, :, shape.context // 3 :: 700] = shape.vocab_size - 1  # where documents start
    trainer = FixedTrainer(random_model(case, rank.device), work.settings(), plan, rank)
    return lambda: trainer.update(trainer.backward(tokens[0], tokens[1])[1], lr_factor=0.01)


def compile_case(case: Case) -> None:
    """Fill the compilers' caches. Beside the other cases, it may run out of memory before then."""
    plan = case.plan().but(graphs=False)
    try:
        stepper(case, plan, Rank(torch.device(plan.device)))()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise


def time_case(case: Case) -> Row:
    rank = Rank(torch.device((plan := case.plan()).device))
    if plan.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    step = stepper(case, plan, rank)
    for _ in range(WARM_UP_STEPS if plan.graphs and case.way != BASELINE else 2):
        step()
    seconds, kinds = seconds_each(step, rank, budget=0.7), Counter[str]()
    for name, _, microseconds in kernel_times(step, rank.device):
        kinds[kind_of(name)] += round(microseconds)
    return {
        "plan": str(plan),
        "tokens_per_second": round(case.workload.batch_tokens / seconds),
        "memory_bytes": process_peak_bytes(rank.device),
        "kernel_ms": {kind: kinds[kind] / 1000 for kind in KINDS},
    }


def generating(case: Case) -> dict[str, float]:
    """Return tokens/s for 1 and 64 sequences. transformers has the precision of training."""
    rank, rates = Rank(torch.device((plan := case.plan()).device)), {}
    model = random_model(case, rank.device).eval()
    decoder = Decoder(model, numbered_tokenizer(model.shape.vocab_size))
    peer: Any = Baseline(model.shape, plan, rank.device).model.to(DTYPES[plan.precision]).eval()
    tokens = min(NEW_TOKENS, model.shape.context - 3)

    def ours(rows: int) -> None:
        decoder.run([Generation([1, 1, 1], tokens, Sampling(0.8, 50, seed=n)) for n in range(rows)])

    def theirs(rows: int) -> None:
        prompts = torch.ones(rows, 3, dtype=torch.long, device=rank.device)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        peer.generate(prompts, do_sample=True, use_cache=True, **lengths)

    def measure(name: str, work: Callable[[int], None]) -> None:
        for rows in (64, 1):
            work(rows)
            seconds = seconds_each(partial(work, rows), rank, budget=1)
            rates[f"{name} x {rows}"] = rows * tokens / seconds

    measure("transformers", theirs)
    measure(f"lmkiln ({decoder.way})", ours)
    decoder.compile()
    if decoder.way.compiled:
        measure(f"lmkiln ({decoder.way})", ours)
    return {name: round(rate) for name, rate in rates.items()}


def show(rows: list[Row]) -> None:
    baselines = {x["model"]: x.get("tokens_per_second") for x in rows if x["way"] == BASELINE}
    lines = [["", "", "tokens/s", "x baseline", "memory", *(f"{kind} ms" for kind in KINDS)]]
    for row in (row for row in rows if "error" not in row):
        speed, baseline = row["tokens_per_second"], baselines.get(row["model"])
        figures = (
            count(speed),
            f"{speed / baseline:.2f}" if baseline else "",
            size(row["memory_bytes"]),
        )
        lines.append(
            [row["model"], row["way"], *figures, *map("{:.1f}".format, row["kernel_ms"].values())]
        )
    table(lines)
    for row in (row for row in rows if "error" in row):
        say(f"FAILED {row['model']}, {row['way']}: {row['error']}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, on any device")
    parser.add_argument("--only", default="", help="the cases whose model has this in its name")
    parser.add_argument("--out", type=Path, help="also write the results as JSON")
    options, started = parser.parse_args(), time.monotonic()
    use_compiler_cache()
    if not (machine := discover()).accelerators and not options.rehearse:
        parser.error("there is no GPU. --rehearse runs a tiny model on the CPU")
    cases = [
        x for x in (rehearsal_cases if options.rehearse else gpu_cases)() if options.only in x.model
    ]
    if not cases:
        parser.error(f"no case has {options.only} in its name")
    plans = {(x.model, x.way == BASELINE, x.plan().but(graphs=False)): x for x in cases}
    to_compile = [x for (*_, plan), x in plans.items() if plan.compile or plan.block != "torch"]
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(max(1, machine.cores // 3), spawning, max_tasks_per_child=1) as pool:
        for case in to_compile:  # one that fails here fails below too, where that is reported
            pool.submit(compile_case, case)
    rows = []
    for case in cases:
        try:
            row = time_case(case)
        except Exception as error:
            row = {"error": " ".join(str(error).split())[:200]}
        rows.append({"model": case.model, "way": case.way} | row)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    show(rows)
    rates = generating(cases[0])
    say(f"\nGenerating, in tokens/s: {'; '.join(f'{x}: {rate}' for x, rate in rates.items())}.")
    say(f"All this took {(seconds := round(time.monotonic() - started))} s.")
    if options.out:
        options.out.write_text(
            json.dumps({"training": rows, "generating": rates, "seconds": seconds})
        )
    return any("error" in row for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
