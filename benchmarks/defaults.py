"""Are the default learning rates near the best, at each width and for each architecture?

Trains short runs on the demo corpus at a third of the defaults, the defaults, and three times them.
"""

import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path

import torch

from lmkiln.console import say, table
from lmkiln.data.config import DataConfig, TokenizerConfig
from lmkiln.data.download import download
from lmkiln.data.shards.encoding import tokenize
from lmkiln.data.tokenizer.sources import build_tokenizer
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.probe import probe
from lmkiln.hardware.process import keep_freed_memory
from lmkiln.model.architectures import Arch
from lmkiln.model.config import ModelConfig
from lmkiln.pipeline.plans import training_job
from lmkiln.training.config import OptimizerName, TrainConfig
from lmkiln.training.loop import train
from lmkiln.workspace import paths

CASES: list[tuple[Arch, OptimizerName, int]] = [
    ("modern", "muon", 64),
    ("modern", "muon", 192),
    ("modern", "muon", 512),
    ("llama", "muon", 128),
    ("gpt2", "muon", 128),
    ("modern", "adamw", 128),
    ("gpt2", "adamw", 64),
    ("gpt2", "adamw", 384),
]
FACTORS = (1 / 3, 1, 3)


def val_loss(root: Path, arch: Arch, optimizer: OptimizerName, width: int, factor: float) -> float:
    model = ModelConfig(arch=arch, layers=2, heads=width // 64, width=width, context=64)
    settings = TrainConfig(tokens=150_000, batch_tokens=1024, optimizer=optimizer).resolved(model)
    rates = {"lr": settings.lr * factor, "adam_lr": settings.adam_lr * factor}
    here = probe()
    precision = "bf16" if here.machine.cpu.native_bf16 else "fp32"
    plan = Plan(micro_batch=16, attention="flash").but(precision=precision)
    job = training_job(model, settings.model_copy(update=rates), plan, here, root)
    with contextlib.redirect_stdout(io.StringIO()):
        train(job, Rank(torch.device("cpu")))
    shutil.rmtree(job.run_folder)
    return float(json.loads((root / paths.TRAIN / "metrics.json").read_bytes())["val_loss"])


def main() -> None:
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        download(DataConfig(tokens=500_000, val_tokens=10_000), root / paths.TEXT)
        build_tokenizer(TokenizerConfig(vocab_size=1024), root / paths.TEXT, root / paths.TOKENIZER)
        tokenizer = load_tokenizer(root / paths.TOKENIZER)
        tokenize(root / paths.TEXT, "train", tokenizer, root / paths.TRAIN_SHARDS)
        tokenize(root / paths.TEXT, "val", tokenizer, root / paths.VAL_SHARDS, limit=16_000)
        rows = [["arch", "optimizer", "width", "rates / 3", "default", "rates x 3"]]
        for case in CASES:
            rows.append([*map(str, case), *(f"{val_loss(root, *case, f):.3f}" for f in FACTORS)])
            say(" ".join(rows[-1]))
    table(rows)


if __name__ == "__main__":
    main()
