"""A training job whose files lie where a workspace has them."""

import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmkiln import __version__
from lmkiln.data.shards.order import Weights
from lmkiln.hardware.machine import Probe
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.training.config import TrainSettings
from lmkiln.training.job import Job, MultiNodePlan
from lmkiln.workspace import paths


def training_job(
    model: ModelConfig,
    train: TrainSettings,
    plan: Plan,
    probe: Probe,
    root: Path = Path(),
    trials: Sequence[dict[str, Any]] = (),
    mix: Weights | None = None,
    spreads: Sequence[MultiNodePlan] = (),
) -> Job:
    versions = {
        "lmkiln": __version__,
        "torch": probe.machine.torch,
        "python": platform.python_version(),
    }
    return Job(
        model=model,
        train=train,
        mix=dict(mix or {}),
        plan=plan,
        spreads=list(spreads),
        machine=probe.machine.devices(plan.device)[0].name,
        matmul_ceiling=probe.matmul_ceiling(plan.device, plan.precision, plan.processes),
        record={"trials": list(trials), "versions": versions},
        run_folder=str(root / paths.CHECKPOINTS / "unnamed"),
        base=str(root / paths.BASE),
        tokenizer=str(root / paths.TOKENIZER),
        train_shards=str(root / paths.TRAIN_SHARDS),
        val_shards=str(root / paths.VAL_SHARDS),
        model_out=str(root / paths.MODEL),
        train_out=str(root / paths.TRAIN),
    )
