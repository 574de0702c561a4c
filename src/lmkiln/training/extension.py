"""What a finished run leaves for an extension, and the checkpoint that an extension makes of it.

The optimizer's state lies in the model's folder, so that DVC keeps and shares it with the weights.
"""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open

from lmkiln.checkpoint.storage import Snapshot, save
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.model.store import load_into, load_weights, save_weights
from lmkiln.training.custom_optimizer import CustomOptimizer
from lmkiln.training.job import Job
from lmkiln.training.start import starting_model
from lmkiln.training.state import Tensors, gather
from lmkiln.training.step import Trainer, model_state

VERSION = 1
OPTIMIZER_FILE = "optimizer.safetensors"

FinalState = tuple[Tensors, dict[str, Any]]


def final_state(trainer: Trainer, spill: Path | None = None) -> FinalState:
    """Gather what a checkpoint has and the stored model lacks. Every rank must call it."""
    adapters = model_state(trainer.model) if trainer.model.shape.lora_rank else {}
    record: dict[str, Any] = {"version": VERSION}
    if isinstance(trainer.optimizer, CustomOptimizer):
        record["optimizer"] = trainer.optimizer.outline()
    return gather(
        adapters | trainer.optimizer.state(), trainer.rank, spill, trainer.heartbeat
    ), record


def write_final_state(state: FinalState, model_folder: Path) -> None:
    save_weights(state[0], model_folder / OPTIMIZER_FILE, {"lmkiln": json.dumps(state[1])})


def checkpoint_from(job: Job, model_folder: Path, train_folder: Path, *, with_state: bool) -> None:
    """Write a finished run's outputs into the job's run folder, as a checkpoint."""
    log = [json.loads(line) for line in (train_folder / "log.jsonl").read_bytes().splitlines()]
    record = {"log": log, "plans": json.loads((train_folder / "plans.json").read_bytes())["plans"]}
    model = starting_model(job)
    if not model.shape.lora_rank:  # its matrices are the base's, and its adapters are in the state
        load_into(model, model_folder, load_tokenizer(Path(job.tokenizer)).hash)
    tensors = model_state(model)
    if with_state:
        with safe_open(path := model_folder / OPTIMIZER_FILE, "pt") as file:
            record |= json.loads(file.metadata()["lmkiln"])
        if record.pop("version") > VERSION:
            raise LmkilnError(f"A newer lmkiln wrote the run's {OPTIMIZER_FILE}. Upgrade lmkiln.")
        tensors |= load_weights(path)
    else:
        record["weights_only"] = True
    save(Snapshot(len(log), tensors, record), Path(job.run_folder), job.checkpoint.keep)
