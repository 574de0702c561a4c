"""A softmax over a sample of the vocabulary, which saves most of the head's arithmetic.

Each step draws its candidates by priority sampling (Nick Duffield and others, 2007). A token's
weight is its count among the step's targets, so frequent tokens are always drawn. A rarer candidate
stands for those that were left out, and its logit is raised to match.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lmkiln.distributed.ranks import Axis
from lmkiln.hardware.graphs import Run, call
from lmkiln.kernels.loss import IGNORE, Candidates, sampled_loss
from lmkiln.model.layers import derive, step_key
from lmkiln.model.protocol import Execution, Model, cross_entropy
from lmkiln.model.scorer import Pass

NOISE_BITS = 12
UNIT = 2**10  # the weight of one occurrence. Whole numbers make every device draw alike


class SampledSoftmax:
    """A `Criterion`. It draws into the same tensors at each step, so that graphs can read them."""

    def __init__(self, vocab_size: int, count: int, seed: int, device: torch.device) -> None:
        self.seed, self.is_on = seed, False
        self._counts = torch.zeros(vocab_size, device=device)
        self._key = torch.zeros((), dtype=torch.long, device=device)
        self.candidates = Candidates(
            tokens=torch.zeros(count, dtype=torch.long, device=device),
            boosts=torch.zeros(count, device=device),
            columns=torch.zeros(vocab_size, dtype=torch.long, device=device),
        )

    def draw(self, step: int, targets: Tensor, ranks: Axis, run: Run = call) -> None:
        """Draw for a step whose targets the `ranks` share. All of them must call it."""
        self.is_on = True
        self._key.fill_(int(step_key(self.seed, step)))
        run(self._count, targets)
        ranks.all_reduce(self._counts)
        run(self._choose)

    def _count(self, targets: Tensor) -> None:
        targets = targets.flatten()
        self._counts.zero_().index_add_(0, targets.clamp(min=0), (targets != IGNORE).float())

    def _choose(self) -> None:
        tokens, boosts, columns = self.candidates
        ids = torch.arange(len(columns), device=columns.device)
        # A token that the step lacks counts as half an occurrence.
        weights = UNIT * self._counts.clamp(max=UNIT**2).long() + UNIT // 2
        noise = derive(self._key, len(ids)) >> (32 - NOISE_BITS)
        priorities = (weights << NOISE_BITS) // (noise + 1)
        order = (priorities * len(ids) + ids).topk(len(tokens) + 1).indices  # ids break ties
        tokens.copy_(order[:-1])
        threshold = priorities[order[-1:]].float()  # a token of this weight is certain to be drawn
        boosts.copy_((threshold / weights[tokens]).log().clamp(min=0))
        columns.fill_(len(tokens) - 1).scatter_(0, tokens, ids[: len(tokens)])

    def __call__(self, model: Model, passed: Pass, execution: Execution) -> Tensor:
        if not (self.is_on and torch.is_grad_enabled()):
            return cross_entropy(model, passed, execution)
        hidden, targets = passed.hidden.flatten(0, 1), passed.targets.flatten()
        own = execution.fuse(_own_logits)(model.head_vectors, hidden, targets)
        head = model.head_vectors(self.candidates.tokens)
        kernel = execution.loss_rows
        return sampled_loss(hidden, head, own, targets, self.candidates, model.softcap, kernel)


def _own_logits(vectors: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    return (vectors(targets.clamp(min=0)) * hidden).sum(1)
