"""This machine's plan for a workload, and the training job that follows it.

The GPU check uses this on machines without DVC, so it imports nothing that reads YAML.
"""

import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmkiln import __version__
from lmkiln.console import detail
from lmkiln.data.shards.order import Weights
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned
from lmkiln.hardware.machine import Probe
from lmkiln.hardware.plan import HardwareConfig, Plan
from lmkiln.model.config import ModelConfig
from lmkiln.training.config import TrainSettings
from lmkiln.training.job import Job, MultiNodePlan
from lmkiln.tuning.workload import Workload, request_hash
from lmkiln.workspace import paths


def current_plan(
    workload: Workload, pins: HardwareConfig, here: Probe, nodes: int
) -> tuple[Plan, list[dict[str, Any]], list[MultiNodePlan]]:
    """Return the plan, its trials and its layouts over several nodes.

    The tuner, which imports torch, is called only if plan.json has no plan for this work here.
    """
    with suppress(LmkilnError):
        stored = read_versioned(paths.PLAN, 1)
        made_for = here.machine.fingerprint, request_hash(workload, pins, nodes)
        if stored["device"] and (stored["fingerprint"], stored["request"]) == made_for:
            detail(f"Using the trials in {paths.PLAN}.")
            plan = Plan(**{key: stored[key] for key in Plan.model_fields if key in stored})
            return plan, stored["trials"], [MultiNodePlan(**x) for x in stored.get("spreads", [])]
    from lmkiln.tuning.tune import current_tuning

    tuning = current_tuning(paths.PLAN, workload, pins, here, nodes)
    return tuning.require_plan(), [x.model_dump() for x in tuning.trials], tuning.spreads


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
