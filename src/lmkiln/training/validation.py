"""Validation during training: on a fixed subset as the run goes, and on all the text at its end."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from lmkiln.data.shards.batches import HeldOut, count_targets
from lmkiln.training.history import diverged
from lmkiln.training.step import Trainer

VALIDATIONS = 20  # in a run, unless train.val_every says otherwise
SHARE = 0.02  # of the run's arithmetic, that they may take
FORWARD_SHARE = 1 / 3  # of a training token's cost
LEAST_TOKENS = 2048  # in the subset, however short the run


def subset_stride(tokens: int, val_tokens: int) -> int:
    """Return which share of the validation windows a run of that many tokens is watched on."""
    affordable = SHARE * tokens / FORWARD_SHARE / VALIDATIONS
    return max(1, min(math.ceil(val_tokens / affordable), val_tokens // LEAST_TOKENS))


def validation_interval(steps: int, batch_tokens: int, val_tokens: int) -> int:
    """Return the steps between validations, which never read more tokens than training does."""
    return math.ceil(max(steps / VALIDATIONS, val_tokens / batch_tokens))


@dataclass(frozen=True)
class Validation:
    """The validation of one segment of a run. Every rank must call each method."""

    trainer: Trainer
    streams: Sequence[HeldOut]
    steps: range

    @property
    def stride(self) -> int:
        tokens = len(self.steps) * self.trainer.settings.batch_tokens
        return subset_stride(tokens, sum(map(len, self.streams)))

    @property
    def interval(self) -> int:
        settings, subset = self.trainer.settings, sum(map(len, self.streams)) // self.stride
        if settings.val_every != "auto":
            return settings.val_every
        return validation_interval(len(self.steps), settings.batch_tokens, subset)

    def is_due(self, done: int) -> bool:
        return (done - self.steps.start) % self.interval == 0 or done == self.steps.stop

    def of_subset(self, done: int) -> float:
        return self._loss(self.stride, done)

    def of_all(self, done: int) -> float:
        return self._loss(1, done)

    def _loss(self, stride: int, done: int) -> float:
        context = self.trainer.model.shape.context
        losses = [self.trainer.validate(stream, stride) for stream in self.streams]
        loss = statistics.fmean(losses, [count_targets(x, context, stride) for x in self.streams])
        if not math.isfinite(loss):
            raise diverged("the validation loss is not finite", done)
        return loss
