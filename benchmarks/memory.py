"""Peak memory and time of a 124M step on 8 x 1,024 tokens on the CPU, beside the baseline."""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from lmkiln.console import size, table
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import keep_freed_memory, process_peak_bytes
from lmkiln.model.config import ModelConfig
from lmkiln.model.transformer import Transformer
from lmkiln.selfcheck.speed import Baseline
from lmkiln.training.config import TrainConfig
from lmkiln.training.step import Trainer

MODEL = ModelConfig(layers=12, heads=6, width=768, context=1024)
VOCAB, CPU = 50_257, torch.device("cpu")


def second_step(ours: bool, plan: Plan) -> tuple[float, int]:
    """The first has made the optimizer's state."""
    inputs, targets = torch.randint(VOCAB, (2, 8, 1024))
    if ours:
        keep_freed_memory()
        (model := Transformer(MODEL.shape(VOCAB))).initialise(0)
        trainer = Trainer(model, TrainConfig(batch_tokens=8192).resolved(MODEL), plan, Rank(CPU))
    else:
        baseline = Baseline(MODEL.shape(VOCAB), plan, CPU)
    for _ in range(2):
        started = time.perf_counter()
        if ours:
            trainer.update(trainer.backward(inputs, targets)[1], 1.0)
        else:
            baseline.step(inputs, targets, 1e-4)
    return time.perf_counter() - started, process_peak_bytes(CPU)


def main() -> None:
    results = {}
    for name, micro_batch in (("baseline", 8), ("lmkiln", 8), ("lmkiln", 2)):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            plan = Plan(micro_batch=micro_batch, attention="flash")
            results[name, micro_batch] = pool.submit(second_step, name == "lmkiln", plan).result()
    seconds, memory = results["baseline", 8]
    rows = [
        (name, str(n), size(m), f"{m / memory:.2f}", f"{s:.0f} s", f"{s / seconds:.2f}")
        for (name, n), (s, m) in results.items()
    ]
    table([("", "micro-batch", "peak memory", "ratio", "step", "ratio"), *rows])


if __name__ == "__main__":
    main()
