"""When the ranks save and stop, and how they take a run up again. Rank 0 alone touches the disk."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmkiln.checkpoint.folder import clear_partial, newest_sound
from lmkiln.checkpoint.progress import LOG, SAVE_NOW
from lmkiln.checkpoint.storage import Saver, Snapshot, mapped, read_record
from lmkiln.console import say
from lmkiln.files import hold_lock
from lmkiln.training.custom_optimizer import CustomOptimizer
from lmkiln.training.history import LogRow
from lmkiln.training.job import Job
from lmkiln.training.preview import write_outline
from lmkiln.training.state import Tensors, catalogue, copy_of, gather, scatter
from lmkiln.training.step import LossScale, Trainer, model_state


class Checkpoints:
    """Every rank must call each method, in the same order."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.job, self.trainer, self.rank = job, trainer, trainer.rank
        self.run = Path(job.run_folder)
        # A model that is divided between the ranks is never in one's memory whole.
        self.spill = self.run if trainer.plan.divides_model else None
        self.log: list[LogRow] = []
        self.plans: list[dict[str, Any]] = []  # of the launches before this one
        self.best: Tensors = {}  # on rank 0, the weights of the best validation so far
        if self.rank.leads:  # an earlier launch may still be writing its last checkpoint
            self._lock = hold_lock(self.run / "writer.lock", wait=True)
            clear_partial(self.run)
            write_outline(job, trainer.model.shape)
        self._restore()
        self.first_step = self.snapshot_step = len(self.log)
        self.saver = Saver(self.run, job.checkpoint.keep, self.first_step)
        self.snapshot_time = time.monotonic()
        self._show("w", self.log)

    def add(self, row: LogRow) -> None:
        self.log.append(row)
        self._show("a", [row])

    def keep_as_best(self) -> None:
        self.best = self._gather(model_state(self.trainer.model))

    def _gather(self, live: Tensors) -> Tensors:
        return gather(live, self.rank, self.spill, self.trainer.heartbeat)

    def _best_by_stored_name(self) -> Tensors:
        return {f"best.{name}": tensor for name, tensor in self.best.items()}

    def _show(self, mode: str, rows: list[LogRow]) -> None:
        """Write rows to a copy of the log, for watching. Errors are left for saves to report."""
        if self.rank.leads:
            with suppress(OSError), (self.run / LOG).open(mode) as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)

    def _restore(self) -> None:
        folder = newest_sound(self.run) if self.rank.leads else None
        if (record := self.rank.gather(folder and read_record(folder))[0]) is None:
            return
        state, optimizer, stored = model_state(self.trainer.model), self.trainer.optimizer, {}
        if isinstance(optimizer, CustomOptimizer) and "optimizer" in record:
            state_dicts, blank = optimizer.blank_state(record["optimizer"])  # made only as it steps
            state |= blank
        elif not record.get("weights_only"):
            state |= optimizer.state()
        shapes = {name: entry.shape for name, entry in catalogue(state, self.rank).items()}
        if folder:
            stored = mapped(folder, shapes)
            if record.get("has_best"):
                best = {f"best.{n}": shape for n, shape in shapes.items() if n.startswith("model.")}
                for name, values in mapped(folder, best).items():  # its files will be pruned
                    self.best[name.removeprefix("best.")] = copy_of(values, self.spill)
            say(f"Resuming from step {len(record['log']):,}.")
        scatter(stored, state, self.rank, self.trainer.heartbeat)
        if isinstance(optimizer, CustomOptimizer) and "optimizer" in record:
            optimizer.load(state_dicts)
        self.log, self.plans = record["log"], record["plans"]
        if self.trainer.loss_scale.enabled and record.get("loss_scale", {}).get("enabled"):
            self.trainer.loss_scale = LossScale(**record["loss_scale"])

    def plans_used(self) -> list[dict[str, Any]]:
        if len(self.log) == self.first_step:
            return self.plans
        where = {
            "from_step": self.first_step,
            "machine": self.job.machine,
            "nodes": self.job.nodes.count,
        }
        return [*self.plans, where | self.trainer.plan.model_dump() | self.job.record]

    def save_if_due(self, *, stop: bool) -> bool:
        """Save if it is time or a rank was asked to stop. Returns whether one was."""
        due, stop = self.rank.any(self.rank.leads and self._is_due(), stop)
        if stop:
            self.save_now()
        elif due:
            self._snapshot()
        return stop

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
        tensors = self._gather(self.trainer.state()) | self._best_by_stored_name()
        if self.rank.leads:
            scale = dict(vars(self.trainer.loss_scale))
            record: dict[str, Any] = {
                "log": list(self.log),
                "plans": self.plans_used(),
                "loss_scale": scale,
            }
            record |= {"has_best": True} if self.best else {}
            if isinstance(self.trainer.optimizer, CustomOptimizer):
                record["optimizer"] = self.trainer.optimizer.outline()
            self.saver.start(Snapshot(len(self.log), tensors, record))

    def close(self) -> None:
        self.saver.wait()
        if self.rank.leads:
            self._lock.close()
