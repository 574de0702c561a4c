"""Validation during training: on a fixed subset as the run goes, and on all the text at its end."""

import math

from lmkiln.training.history import Diverged
from lmkiln.training.objectives.objective import Objective
from lmkiln.training.step import Trainer

VALIDATIONS = 20  # in a run, unless train.val_every says otherwise
SHARE = 0.02  # of the run's arithmetic, that they may take
FORWARD_SHARE = 1 / 3  # of a training token's cost
LEAST_TOKENS = 2048  # in the subset, however short the run


def subset_stride(tokens: int, val_tokens: int) -> int:
    """Return n, such that a run of that many tokens validates on every nth window as it goes."""
    affordable = SHARE * tokens / FORWARD_SHARE / VALIDATIONS
    return max(1, min(math.ceil(val_tokens / affordable), val_tokens // LEAST_TOKENS))


def validation_interval(steps: int, batch_tokens: int, val_tokens: int) -> int:
    """Return the steps between validations, which never read more tokens than training does."""
    return math.ceil(max(steps / VALIDATIONS, val_tokens / batch_tokens))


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
