"""Loss and bits per byte on the validation text."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from lmkiln.data.shards.batches import Batch, count_windows, validation_batches
from lmkiln.data.shards.format import TokenStream
from lmkiln.data.shards.order import share
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.evaluation.scoring import Score, Scores
from lmkiln.evaluation.tasks import Metrics
from lmkiln.kernels.loss import IGNORE
from lmkiln.model.protocol import PLAIN, Execution, Model, token_losses

BATCH_TOKENS = 4096  # without gradients, this fits wherever the model does
GPU_BATCH_TOKENS = 16384  # a GPU is idle between the launches of smaller ones


def score(model: Model, stream: TokenStream, end_of_text: int | None = None) -> Metrics:
    """Score the validation text in fp32, on the model's own device."""
    text = ValidationText(stream, end_of_text)
    return text.metrics(text.score(model, PLAIN, Rank(model.device), lambda done: None))


@dataclass(frozen=True)
class ValidationText:
    """The validation text as a `Part`. Ranks share its windows.

    Each gives two sums: over the targets that are text, and over those that are end-of-text.
    """

    stream: TokenStream
    end_of_text: int | None = None  # by default, the model's last id
    name = "validation"
    compiles = True

    def __post_init__(self) -> None:
        if not self.stream.text_bytes or self.tokens < 1:
            raise LmkilnError("The validation tokens decode to no text. Raise data.val_tokens.")

    @property
    def tokens(self) -> int:
        return len(self.stream) - 1

    def first_losses(self, model: Model, execution: Execution) -> tuple[list[float], int]:
        windows = range(count_windows(self.stream, model.shape.context))
        inputs, targets = next(self._batches(model, execution, windows, lambda done: None))
        scored = min(self.tokens, targets.numel())
        return [model.loss(inputs, targets, execution).item() / scored], scored

    def score(
        self, model: Model, execution: Execution, rank: Rank, advance: Callable[[float], None]
    ) -> Scores:
        count = count_windows(self.stream, model.shape.context)
        windows = share(count, rank.index, rank.world_size)
        batches = self._batches(model, execution, windows, advance)
        end = model.shape.vocab_size - 1 if self.end_of_text is None else self.end_of_text
        sums = [torch.zeros(2, device=model.device)]
        for inputs, targets in batches:
            losses, ends = token_losses(model, inputs, targets, execution), targets.flatten() == end
            sums.append(torch.stack((losses.where(~ends, 0).sum(), losses.where(ends, 0).sum())))
        return [[Score([-nats]) for nats in torch.stack(sums).cpu().double().sum(0).tolist()]]

    def metrics(self, scores: Scores) -> Metrics:
        """Return the loss, and bits per byte, which leaves out end-of-text: it has no bytes."""
        (of_text, of_ends), n_bytes = scores[0], self.stream.text_bytes
        assert n_bytes
        return {
            "val_loss": -(of_text.total + of_ends.total) / self.tokens,
            "val_bpb": -of_text.total / math.log(2) / n_bytes,
            "val_tokens": self.tokens,
            "val_bytes": n_bytes,
        }

    def _batches(
        self, model: Model, execution: Execution, windows: range, advance: Callable[[float], None]
    ) -> Iterator[Batch]:
        context, device = model.shape.context, model.device
        size = max(1, (GPU_BATCH_TOKENS if device.type == "cuda" else BATCH_TOKENS) // context)
        batches = validation_batches(self.stream, context, windows, size, device)
        for index, (inputs, targets) in enumerate(batches, start=1):
            if execution.fixed_shapes:
                padding = (0, 0, 0, size - len(inputs))
                inputs, targets = F.pad(inputs, padding), F.pad(targets, padding, value=IGNORE)
            yield inputs, targets
            advance(min(1, index * size / len(windows)))
