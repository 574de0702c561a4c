"""When the ranks save and stop, how they resume, and how an unfinished run's model is opened.

Only rank 0 reads and writes the disk.
"""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lmkiln.checkpoint.folder import clear_partial, newest_sound, step_of, uploading
from lmkiln.checkpoint.progress import LOG, OUTLINE, SAVE_NOW
from lmkiln.checkpoint.storage import Saver, Snapshot, load, mapped, read_record
from lmkiln.console import say
from lmkiln.data.tokenizer.tokenizers import Tokenizer, load_tokenizer
from lmkiln.errors import Stopped
from lmkiln.files import hold_lock, read_versioned, replacing_folder, write_versioned
from lmkiln.model.protocol import Model
from lmkiln.model.shape import Shape
from lmkiln.model.store import build_model, load_into, read_own_shape, save_config
from lmkiln.training.history import LogRow
from lmkiln.training.job import Job
from lmkiln.training.loss_scale import LossScale
from lmkiln.training.state import Tensors, catalogue, copy_of, gather, model_state, scatter
from lmkiln.training.step import Trainer

VERSION = 1
TRAINING = "training.json"


class Checkpoints:
    """Every rank must call each method, in the same order."""

    def __init__(self, job: Job, trainer: Trainer, tokenizer: Tokenizer) -> None:
        self.job, self.trainer, self.rank = job, trainer, trainer.rank
        self.run = Path(job.run_folder)
        # A divided model may not fit one rank's memory, so it is gathered into files here.
        self.spill = self.run if trainer.plan.divides_model else None
        self.log: list[LogRow] = []
        self.plans: list[dict[str, Any]] = []  # of the launches before this one
        self.best: Tensors = {}  # on rank 0, the weights of the best validation so far
        if self.rank.leads:  # an earlier launch may still be writing its last checkpoint
            self._lock = hold_lock(self.run / "writer.lock", wait=True)
            clear_partial(self.run)
            _write_outline(job, trainer.model.shape, tokenizer)
        self._restore()
        self.first_step = self.snapshot_step = len(self.log)
        self.saver = Saver(self.run, job.checkpoint.keep, self.first_step)
        self.snapshot_time = time.monotonic()
        self._write_log("w", self.log)

    def add(self, row: LogRow) -> None:
        self.log.append(row)
        self._write_log("a", [row])

    def keep_as_best(self) -> None:
        self.best = self._gather(model_state(self.trainer.model))

    def _gather(self, live: Tensors) -> Tensors:
        return gather(live, self.rank, self.spill, self.trainer.heartbeat)

    def _write_log(self, mode: str, rows: list[LogRow]) -> None:
        """Write rows to the live log, which status commands read. Saves report a full disk."""
        if self.rank.leads:
            with suppress(OSError), (self.run / LOG).open(mode) as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)

    def _restore(self) -> None:
        folder, trainer = newest_sound(self.run) if self.rank.leads else None, self.trainer
        if (record := self.rank.gather(folder and read_record(folder))[0]) is None:
            return

        def fill(live: Tensors) -> Tensors:
            shapes = {name: entry.shape for name, entry in catalogue(live, self.rank).items()}
            stored = mapped(folder, shapes) if folder else {}
            scatter(stored, live, self.rank, trainer.heartbeat)
            return stored

        weights = fill(model_state(trainer.model))
        if not record.get("weights_only"):
            trainer.optimizer.load(record.get("optimizer"), fill)
        if folder and record.get("has_best"):  # copied, since the folder will be pruned
            best = mapped(folder, {f"best.{name}": x.shape for name, x in weights.items()})
            self.best = {name: copy_of(best[f"best.{name}"], self.spill) for name in weights}
        self.log, self.plans = record["log"], record["plans"]
        if trainer.loss_scale.enabled and record.get("loss_scale", {}).get("enabled"):
            trainer.loss_scale = LossScale(**record["loss_scale"])
        if folder:
            say(f"Resuming from step {len(self.log):,}.")

    def plans_used(self) -> list[dict[str, Any]]:
        if len(self.log) == self.first_step:
            return self.plans
        job = self.job
        where = {"from_step": self.first_step, "machine": job.machine, "nodes": job.nodes.count}
        return [*self.plans, where | self.trainer.plan.model_dump() | job.record]

    def save_if_due(self, *, stop: bool) -> None:
        """Save if it is time. If any rank was asked to `stop`, save and raise `Stopped`."""
        due, stop = self.rank.any(self.rank.leads and self._is_due(), stop)
        if stop:
            self.save_now()
            raise Stopped(
                f"Stopped after step {len(self.log):,}, and saved up to step "
                f"{self.saver.saved_step:,}. The same command resumes."
            )
        if due:
            self._snapshot()

    def _is_due(self) -> bool:
        if self.saver.busy or len(self.log) == self.snapshot_step:
            return False
        with suppress(FileNotFoundError):
            (self.run / SAVE_NOW).unlink()
            return True
        return time.monotonic() - self.snapshot_time >= self.job.checkpoint.every_seconds

    def save_now(self) -> None:
        self.saver.wait()
        self._snapshot()
        self.saver.wait()

    def _snapshot(self) -> None:
        if len(self.log) == self.snapshot_step:
            return
        self.snapshot_step, self.snapshot_time = len(self.log), time.monotonic()
        tensors = self._gather(self.trainer.state())
        if self.rank.leads:
            tensors |= {f"best.{name}": tensor for name, tensor in self.best.items()}
            record = {
                "log": list(self.log),
                "plans": self.plans_used(),
                "loss_scale": asdict(self.trainer.loss_scale),
                "has_best": bool(self.best),
                "optimizer": self.trainer.optimizer.outline(),
            }
            self.saver.start(Snapshot(len(self.log), tensors, record))

    def close(self) -> None:
        self.saver.wait()
        if self.rank.leads:
            self._lock.close()


def _write_outline(job: Job, shape: Shape, tokenizer: Tokenizer) -> None:
    """Write what `load_checkpoint` needs besides a checkpoint. Saves will report a full disk."""
    with suppress(OSError), replacing_folder(Path(job.run_folder, OUTLINE)) as new:
        save_config(shape, tokenizer.hash, new)
        tokenizer.save(new)
        adapters = shape.model_dump(include={"lora_rank", "tuned_tables"})
        base = str(Path(job.base).resolve())  # has the weights that adapters leave as they are
        write_versioned(new / TRAINING, VERSION, {"adapters": adapters, "base": base})


def load_checkpoint(checkpoint: Path, steps: int, trust_code: bool) -> tuple[Model, Tokenizer]:
    """Load a checkpoint's model on the CPU, for a run of that many steps."""
    outline = checkpoint.with_name(OUTLINE)
    tokenizer, training = load_tokenizer(outline), read_versioned(outline / TRAINING, VERSION)
    model = build_model(read_own_shape(outline, trust_code).model_copy(update=training["adapters"]))
    if model.shape.lora_rank:
        load_into(model, Path(training["base"]), tokenizer.hash)
    with uploading(checkpoint), torch.no_grad():  # so that the run does not remove it meanwhile
        load(checkpoint, model_state(model))
    model.set_step(step_of(checkpoint.name), steps)
    return model, tokenizer
