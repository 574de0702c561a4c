"""Direct preference optimization (Rafael Rafailov and others, 2023, equation 7).

    loss = -log sigmoid(beta * (log ratio of the chosen reply - log ratio of the rejected one))

A reply's ratio is its probability under the model, over that under the reference. The reference is
the starting model. It scores every reply once, before the first step, so no second model is held.
A pair's two replies lie in two adjacent rows, at the same ordinal in each.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.console import plural, progress
from lmkiln.data.shards.packed import PackedRows, drawn_items
from lmkiln.data.shards.ragged import Rows, laid_out
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, write_versioned
from lmkiln.kernels.loss import IGNORE, split_values, with_values
from lmkiln.model.protocol import Criterion, Execution, Model
from lmkiln.model.scorer import Pass
from lmkiln.training.history import StartRow, best_step
from lmkiln.training.job import Job
from lmkiln.training.post_config import DpoConfig
from lmkiln.training.step import Step, Trainer
from lmkiln.training.verdict import IMPROVED, MARGIN, FinishedRun

VERSION, REFERENCE = 1, "reference.json"  # beside the checkpoints, for a run that resumes
SCORED_AT_ONCE = 128  # pairs, on each rank


def dpo_loss(beta: float) -> Criterion:
    """Each target carries an equal share of its reply's loss under the reference."""

    def criterion(model: Model, passed: Pass, execution: Execution) -> Tensor:
        targets, reference = split_values(passed.targets)
        losses = model.scorer(execution).target_losses(passed._replace(targets=targets))
        ordinals = ((passed.inputs < 0).cumsum(1) - 1).clamp(min=0)  # a negative id opens a reply
        log_ratios, lengths = (
            torch.zeros_like(losses).scatter_add(1, ordinals, by_token)
            for by_token in (reference - losses, (targets != IGNORE).float())
        )
        margins = beta * (log_ratios[0::2] - log_ratios[1::2])
        return -F.logsigmoid(margins).where(lengths[0::2] > 0, 0).sum()

    return criterion


class DpoObjective:
    name, divergence_advice, can_extend = "dpo", "Lower dpo.lr.", False

    def __init__(self, job: Job, config: DpoConfig, tokenizer: Tokenizer) -> None:
        self.shape, self.settings, self.beta = job.shape(tokenizer), job.train, config.beta
        self.criterion, self.stored = dpo_loss(config.beta), Path(job.run_folder, REFERENCE)
        # Each has a conversation to a row: the chosen, the rejected, and then the next pair's.
        self.splits = {
            split: PackedRows(Path(folder), self.shape.context)
            for split, folder in (("train", job.train_shards), ("val", job.val_shards))
        }
        self.count, self.held_out = (x.count // 2 for x in self.splits.values())
        self.pairs, self.val_tokens = config.pairs_in_step(self.count), self.splits["val"].tokens
        self.reference: dict[str, Tensor] = {}  # each reply's loss, as [pairs, 2]

    def epochs(self, steps: int) -> dict[str, float]:
        return {"": steps * self.pairs / self.count}

    def start(self, trainer: Trainer) -> None:
        known = None
        with suppress(LmkilnError):
            known = read_versioned(self.stored, VERSION) if trainer.rank.leads else None
        if not (known := trainer.rank.gather(known)[0]):
            known = {
                split: self._losses(trainer, split, range(x.count // 2), show=True).tolist()
                for split, x in self.splits.items()
            }
            if trainer.rank.leads and torch.tensor(known["train"] + known["val"]).isfinite().all():
                with suppress(OSError):  # a save will report a full disk
                    write_versioned(self.stored, VERSION, known)
        self.reference = {x: torch.tensor(known[x], dtype=torch.float64) for x in self.splits}

    def batches(self, steps: range, trainer: Trainer) -> Iterator[Step]:
        data, device = self.splits["train"], trainer.rank.device
        for step in steps:
            pairs = drawn_items(step, self.pairs, self.count, self.settings.seed)
            own = [pairs[n] for n in trainer.share_of(len(pairs))]
            rows, lengths = self._rows("train", own), data.scored.reshape(-1, 2)[own]
            shares = (self.reference["train"][own] / torch.from_numpy(lengths)).flatten()
            targets = with_values(rows.targets, shares[rows.owners])
            tokens = int(data.lengths.reshape(-1, 2)[pairs].sum())
            yield Step(rows.inputs.to(device), targets.to(device), len(pairs), {"tokens": tokens})

    def _rows(self, split: str, pairs: Sequence[int]) -> Rows:
        sequences = [self.splits[split].pairs(2 * n + side) for n in pairs for side in (0, 1)]
        return laid_out(sequences, self.shape.context, 2, packed=bool(self.shape.packed))

    def _losses(
        self, trainer: Trainer, split: str, pairs: Sequence[int], *, show: bool = False
    ) -> Tensor:
        """Return the summed loss of each of those pairs' replies, as [pairs, 2]."""
        rank, at_once = trainer.rank, SCORED_AT_ONCE * trainer.mesh.data.size
        sums = torch.zeros(2 * len(pairs), dtype=torch.float64)
        with progress(f"reference, {split}", len(pairs), show=show and rank.leads) as report:
            for first in range(0, len(pairs), at_once):
                own = trainer.share_of(len(chunk := pairs[first : first + at_once]))
                rows = self._rows(split, chunk[own.start : own.stop])
                losses = trainer.target_losses(*(x.to(rank.device) for x in rows[:2]))
                places = 2 * (first + own.start) + rows.owners
                sums.index_add_(0, places.flatten(), losses.flatten().double())
                report(first + len(chunk))
        return torch.tensor(rank.gather(sums.tolist()), dtype=sums.dtype).sum(0).view(-1, 2)

    def _margins(self, trainer: Trainer, stride: int = 1) -> Tensor:
        losses = self._losses(trainer, "val", range(0, self.held_out, stride))
        log_ratios = self.reference["val"][::stride] - losses
        return self.beta * (log_ratios[:, 0] - log_ratios[:, 1])

    def validate(self, trainer: Trainer, stride: int) -> float:
        return -float(F.logsigmoid(self._margins(trainer, stride)).mean())

    def before_training(self, validate_all: Callable[[], float]) -> StartRow:
        return {"loss_before": math.log(2)}  # the model is still its reference

    def scores(self, trainer: Trainer) -> dict[str, float]:
        margins = self._margins(trainer)
        return {"accuracy": float((margins > 0).double().mean()), "margin": float(margins.mean())}

    def results(self, run: FinishedRun, model: Model, folder: Path) -> dict[str, object]:
        epochs = self.epochs(len(run.log))[""]
        said = {"verdict": _verdict(run, epochs, self.held_out), "epochs": round(epochs, 3)}
        return {"val_loss_before": run.log[0]["loss_before"], **said}


def _verdict(run: FinishedRun, epochs: float, held_out: int) -> str:
    last, best, lr = len(run.log), best_step(run.curve), max(row["lr"] for row in run.log)
    if run.val_loss >= run.log[0]["loss_before"] - 1e-4:
        factor = 1 / 3 if run.curve[last] > run.curve[0] + 1e-3 else 3
        return f"no better than before tuning.{run.kept} Set dpo.lr={factor * lr:.2g}."
    if run.curve[last] > run.curve[best] + MARGIN:
        shorter = epochs * max(1, best) / last
        return f"overfitted from step {best:,}.{run.kept} Set dpo.epochs={shorter:.2g}."
    return (
        f"{IMPROVED}: it moved towards the chosen reply in {run.scores['accuracy']:.0%} of "
        f"{plural(held_out, 'held-out pair')}, and their loss fell from 0.69 to {run.val_loss:.2f}."
    )
