"""What logging each layer's norms costs, as a share of the steps between two validations."""

import statistics
import time

import torch

from benchmarks.workspaces import CPU
from lmkiln.console import count, table
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.model.store import build_model
from lmkiln.training.config import TrainConfig
from lmkiln.training.norms import LayerNorms
from lmkiln.training.post_config import LEAST_INTERVAL
from lmkiln.training.step import Trainer

BATCH_TOKENS = 2048
MODELS = [(ModelConfig(), 4096), (ModelConfig(layers=12, heads=6, width=768), 32_768)]


def main() -> None:
    rows = [["parameters", "step, ms", "norms, ms", f"share of {LEAST_INTERVAL} steps"]]
    for config, vocab_size in MODELS:
        model = build_model(shape := config.shape(vocab_size), seed=0)
        settings = TrainConfig(batch_tokens=BATCH_TOKENS, sampled_softmax="none").resolved(shape)
        trainer = Trainer(model, settings, Plan(micro_batch=8, precision="bf16"), CPU)
        inputs, targets = torch.randint(vocab_size, (2, len(trainer.rows), shape.context))
        steps, extras = [], []
        for _ in range(5):
            times = [time.perf_counter()]
            _, norm = trainer.backward(inputs, targets)
            times.append(time.perf_counter())
            norms = LayerNorms(trainer)
            times.append(time.perf_counter())
            trainer.update(norm, 1.0)
            times.append(time.perf_counter())
            norms.after_update()
            times.append(time.perf_counter())
            steps.append(times[1] - times[0] + times[3] - times[2])
            extras.append(times[4] - times[0] - steps[-1])
        step, extra = map(statistics.median, (steps, extras))
        share = f"{extra / step / LEAST_INTERVAL:.2%}"
        rows.append([count(shape.parameters), f"{1e3 * step:.0f}", f"{1e3 * extra:.1f}", share])
    table(rows)


if __name__ == "__main__":
    main()
