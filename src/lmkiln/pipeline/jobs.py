"""A training job whose files lie where a workspace has them."""

from pathlib import Path

from lmkiln.hardware.machine import Probe
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.pipeline import paths
from lmkiln.training.config import TrainSettings
from lmkiln.training.job import Job


def training_job(
    model: ModelConfig, train: TrainSettings, plan: Plan, probe: Probe, root: Path = Path()
) -> Job:
    return Job(
        model=model,
        train=train,
        plan=plan,
        machine=probe.machine.devices(plan.device)[0].name,
        matmul_ceiling=probe.matmul_ceiling(plan.device, plan.precision, plan.processes),
        run_folder=str(root / paths.CHECKPOINTS / "unnamed"),
        tokenizer=str(root / paths.TOKENIZER),
        train_shards=str(root / paths.TRAIN_SHARDS),
        val_shards=str(root / paths.VAL_SHARDS),
        model_out=str(root / paths.MODEL),
        train_out=str(root / paths.TRAIN),
    )
