"""All that the training loop knows of what it trains on, and when it validates that."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.model.protocol import Criterion, Model
from lmkiln.model.shape import Shape
from lmkiln.training.config import TrainSettings
from lmkiln.training.epochs import subset_stride, validation_interval
from lmkiln.training.history import Diverged, StartRow
from lmkiln.training.job import Job
from lmkiln.training.objectives.chat import ChatObjective
from lmkiln.training.objectives.dpo import DpoObjective
from lmkiln.training.objectives.grpo import GrpoObjective
from lmkiln.training.objectives.text import TextObjective
from lmkiln.training.step import Step, Trainer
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

    def start(self, trainer: Trainer) -> None:
        """Do what needs the starting weights. A run that resumes has not yet replaced them."""

    def batches(self, steps: range, trainer: Trainer) -> Iterator[Step]:
        """Yield this rank's rows of each step, when the step before it has been taken.

        They must depend only on the seed, the step and the weights, so that no plan changes them.
        """

    def validate(self, trainer: Trainer, stride: int) -> float:
        """Return the mean loss on every `stride`th held-out row. Every rank calls it."""

    def before_training(self, validate_all: Callable[[], float]) -> StartRow:
        """Return what it adds to the log's first row."""

    def scores(self, trainer: Trainer) -> dict[str, float]:
        """Return the final weights' held-out metrics, besides the loss. Every rank calls it."""

    def results(self, run: FinishedRun, model: Model, folder: Path) -> dict[str, object]:
        """Add any files to the model's folder. Returns `verdict`, `epochs` and its own metrics."""


def objective_of(job: Job, tokenizer: Tokenizer) -> Objective:
    if not (post := job.post):
        return TextObjective(job, tokenizer)
    if post.dpo:
        return DpoObjective(job, post.dpo, tokenizer)
    return GrpoObjective(job, post.grpo, tokenizer) if post.grpo else ChatObjective(job, tokenizer)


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
