"""All that the training loop knows of what it trains on, and when it validates that."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import torch

from lmkiln.data.shards.batches import Batch
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.model.protocol import Criterion, Model
from lmkiln.model.shape import Shape
from lmkiln.training.config import TrainSettings
from lmkiln.training.epochs import subset_stride, validation_interval
from lmkiln.training.history import Diverged, StartRow
from lmkiln.training.job import Job
from lmkiln.training.objectives.chat import ChatObjective
from lmkiln.training.objectives.text import TextObjective
from lmkiln.training.step import Trainer
from lmkiln.training.verdict import FinishedRun


class Objective(Protocol):
    name: str  # shown beside the progress
    divergence_advice: str  # the keys of params.yaml to change if the run diverges
    can_extend: bool  # whether `lmkiln extend` can continue it, from its optimizer's last state
    shape: Shape  # of the model while it trains
    settings: TrainSettings  # with the length in tokens
    criterion: Criterion  # a micro-batch's summed loss, from the model's hidden states
    val_tokens: int

    def epochs(self, steps: int) -> dict[str, float]:
        """Return the passes that those steps make over each source."""

    def batches(
        self, steps: range, rows: range, device: torch.device
    ) -> Iterator[tuple[Batch, int]]:
        """Yield those rows of each step, and the count that the step's summed loss is divided by.

        Both must depend only on the seed and the step, so that no plan changes the result.
        """

    def validate(self, trainer: Trainer, stride: int) -> float:
        """Return the mean loss on every `stride`th held-out row. Every rank calls it."""

    def before_training(self, validate_all: Callable[[], float]) -> StartRow:
        """Return what it adds to the log's first row."""

    def results(self, run: FinishedRun, model: Model, folder: Path) -> dict[str, object]:
        """Add any files to the model's folder. Returns `verdict`, `epochs` and its own metrics."""


def objective_of(job: Job, tokenizer: Tokenizer) -> Objective:
    return ChatObjective(job, job.chat, tokenizer) if job.chat else TextObjective(job, tokenizer)


class Validation:
    """The validation of one segment of a run. Every rank must call each method."""

    def __init__(self, objective: Objective, trainer: Trainer, steps: range) -> None:
        self.objective, self.trainer, self.steps = objective, trainer, steps
        batch, every = objective.settings.batch_tokens, objective.settings.val_every
        self.stride = subset_stride(len(steps) * batch, objective.val_tokens)
        automatic = validation_interval(len(steps), batch, objective.val_tokens // self.stride)
        self.interval = automatic if every == "auto" else every

    def is_due(self, done: int) -> bool:
        return (done - self.steps.start) % self.interval == 0 or done == self.steps.stop

    def loss(self, done: int, *, whole: bool = False) -> float:
        """Return the loss on the subset, or on the `whole` validation data."""
        loss = self.objective.validate(self.trainer, 1 if whole else self.stride)
        if not math.isfinite(loss):
            raise Diverged(done, "the validation loss is not finite")
        return loss
