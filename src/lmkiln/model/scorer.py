"""From a model's hidden states to a loss. With a head to give them, logits come in chunks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.kernels.loss import (
    IGNORE,
    Head,
    PlainHead,
    RowKernel,
    chunk_rows,
    chunked_loss,
    scored_first,
    separate_losses,
    torch_rows,
)

# (logits [tokens, vocab_size] in fp32, targets [tokens], any more [tokens, ...]) -> losses [tokens]
TokenLoss = Callable[..., Tensor]


class Pass(NamedTuple):
    """A micro-batch that has passed through the model."""

    inputs: Tensor  # [batch, time]
    targets: Tensor
    hidden: Tensor  # [batch, time, ...]
    rows: int | None = None  # that need logits, if not all do. See `Model.head_rows`


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, ignore_index=IGNORE, reduction="sum")


@dataclass(frozen=True)
class Scorer:
    head: Tensor | None  # None if the hidden states are the logits
    vocab_size: int
    softcap: float = 0.0
    kernel: RowKernel = torch_rows
    matmuls: Callable[[Tensor], Head] = PlainHead
    of_logits: Callable[[Tensor, Tensor], Tensor] = summed_cross_entropy  # with no head
    # If several ranks split the head: what marks its input, and what gives a kernel all logits.
    shared: Callable[[Tensor], Tensor] = lambda hidden: hidden
    gathering: Callable[[RowKernel], RowKernel] = lambda kernel: kernel

    def cross_entropy(self, passed: Pass) -> Tensor:
        """Return the summed loss."""
        hidden, targets = _scored_rows(passed, self.shared(passed.hidden), passed.targets)
        if self.head is None:
            return self.of_logits(hidden, targets)
        how = self.vocab_size, self.softcap, self.kernel, self.matmuls
        return chunked_loss(hidden, self.head, targets, *how)

    def target_losses(self, passed: Pass) -> Tensor:
        """Return each target's loss, as [batch, time]. It is 0 where the target is not scored."""
        like = passed.targets
        every = torch.arange(like.numel(), device=like.device).view_as(like)
        hidden, targets, places = _scored_rows(passed, self.shared(passed.hidden), like, every)
        if self.head is None:
            losses = F.cross_entropy(hidden.float(), targets, ignore_index=IGNORE, reduction="none")
        else:
            how = self.vocab_size, self.softcap, self.kernel
            losses = separate_losses(hidden, self.head, targets, *how)
        if passed.rows is not None:
            losses = losses.new_zeros(like.numel()).index_copy(0, places, losses)
        return losses.view_as(like)

    def summed(self, passed: Pass, token_loss: TokenLoss, *more: Tensor) -> Tensor:
        """Sum any loss over the scored targets. Each of `more` is [batch, time, ...]."""
        given = self.shared(passed.hidden), passed.targets, *more
        hidden, targets, *extras = _scored_rows(passed, *given)

        def losses(logits: Tensor, targets: Tensor, *extras: Tensor) -> Tensor:
            z = logits[:, : self.vocab_size].float()
            z = self.softcap * torch.tanh(z / self.softcap) if self.softcap else z
            return token_loss(z, targets.clamp(min=0), *extras).where(targets != IGNORE, 0)

        if self.head is None:
            return losses(hidden, targets, *extras).sum()
        chunks = [iter(x.split(chunk_rows(hidden.device.type, len(self.head)))) for x in extras]

        @torch.enable_grad()
        def kernel(logits: Tensor, targets: Tensor, *_: object) -> tuple[Tensor, Tensor]:
            own = losses(logits := logits.detach().requires_grad_(), targets, *map(next, chunks))
            return own.detach(), torch.autograd.grad(own.sum(), logits)[0]

        how = self.vocab_size, self.softcap, self.gathering(kernel)
        return chunked_loss(hidden, self.head, targets, *how)


def _scored_rows(passed: Pass, *tensors: Tensor) -> list[Tensor]:
    flat = [x.flatten(0, 1) for x in tensors]
    if passed.rows is None:
        return flat
    chosen = scored_first(passed.targets.flatten())[: passed.rows]
    return [x.index_select(0, chosen) for x in flat]
