"""What one checkpoint of the 124M model costs training, as a share of the default interval.

The same steps are timed without a save and with one: its copy, and its writing in the background.
"""

import tempfile
import time
from pathlib import Path

import torch

from lmkiln.checkpoint.folder import CheckpointConfig
from lmkiln.console import say, size
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.probe import probe
from lmkiln.hardware.process import joined
from lmkiln.model.config import ModelConfig
from lmkiln.model.transformer import Transformer
from lmkiln.pipeline.plans import training_job
from lmkiln.selfcheck.runs import write_synthetic_data
from lmkiln.training.checkpoints import Checkpoints
from lmkiln.training.config import TrainConfig
from lmkiln.training.history import LogRow
from lmkiln.training.step import Trainer

ROUNDS, STEPS = 6, 2


def main() -> None:
    here, config = probe(), ModelConfig(arch="gpt2", layers=12, heads=12, width=768, context=1024)
    settings = TrainConfig(batch_tokens=1024, optimizer="adamw").resolved(config)
    device = here.machine.devices(here.machine.best_device)[0]
    plan = Plan(device=device.type, precision="bf16" if device.native_bf16 else "fp32")
    with tempfile.TemporaryDirectory() as folder, joined(plan, 0, Path(folder)) as rank:
        model = Transformer(config.shape(50_257))
        model.initialise(0)
        trainer = Trainer(model, settings, plan, rank)
        job = training_job(config, settings, plan, here, Path(folder))
        write_synthetic_data(Path(folder), 300, 100, 100)
        run = Checkpoints(job, trainer, load_tokenizer(Path(job.tokenizer)))
        tokens = torch.randint(50_257, (2, 1, 1024), device=rank.device)

        def timed(*, saving: bool, steps: int = STEPS) -> float:
            started = time.perf_counter()
            run.snapshot_time = -torch.inf if saving else torch.inf
            for _ in range(steps):
                loss, norm = trainer.backward(*tokens)
                run.add(LogRow(step=0, loss=loss, lr=0, grad_norm=norm, tokens_per_second=0))
                run.save_if_due(stop=False)
                trainer.update(norm, 0.01)
            run.saver.wait()
            return time.perf_counter() - started

        for _ in range(job.checkpoint.keep + 1):  # until each save also removes an old one
            timed(saving=True, steps=1)
        costs = [timed(saving=True) - timed(saving=False) for _ in range(ROUNDS)]
        n_bytes = sum(tensor.nbytes for tensor in trainer.state().values())
    interval = CheckpointConfig().every_seconds
    say(f"{size(n_bytes)} on {plan}: {', '.join(f'{cost:.1f} s' for cost in costs)} a checkpoint")
    say(f"{sum(costs) / ROUNDS / interval:.2%} of training, at one in {interval:g} s")


if __name__ == "__main__":
    main()
