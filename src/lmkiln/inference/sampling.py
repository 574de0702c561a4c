"""Draw the next token of every sequence, on the device.

A draw adds Gumbel noise to the logits and takes the largest. The noise is a hash of the seed, the
token's number in the reply and its id. So it is the same on any device and in any batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.model.layers import derive, step_key
from lmkiln.model.protocol import PLAIN, Execution

# Given a reply's tokens so far, what to add to the logits [vocab_size] of the next.
Bias = Callable[[list[int]], NDArray[np.float32]]
TEMPERATURES = (1e-6, 1e6)  # beyond these, fp32 draws nothing different


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 takes the likeliest
    top_k: int = 0  # 0 is all
    top_p: float = 1.0
    seed: int = 0

    @property
    def key(self) -> int:
        """The key of the first token's noise. Each later token's is one more."""
        return int(step_key(self.seed % 2**63, 0))

    def ranks(self, vocab_size: int) -> int:
        """Return how many of the largest logits the filters need to see."""
        if self.temperature and 0 < self.top_k < vocab_size:
            return self.top_k
        return vocab_size if self.temperature and self.top_p < 1 else 0


def penalties(frequency: float, presence: float, vocab_size: int) -> Bias:
    """OpenAI's penalties: for each time that the reply has a token, and for having it at all."""

    def bias(tokens: list[int]) -> NDArray[np.float32]:
        counts = np.bincount(tokens, minlength=vocab_size).astype(np.float32)
        return -frequency * counts - np.float32(presence) * (counts > 0)

    return bias


class Filters(NamedTuple):
    """Each row's sampling, as tensors [rows]."""

    temperature: Tensor
    top_p: Tensor
    ranks: Tensor  # as `Sampling.ranks`
    keys: Tensor


def draw(logits: Tensor, filters: Filters, ranks: int, execution: Execution = PLAIN) -> Tensor:
    """Draw an id from each row of logits [rows, vocab_size]. No row has more than `ranks`."""
    ranked = largest(logits, ranks) if ranks else None
    scores: Tensor = execution.fuse(_noisy_logits)(logits, ranked, filters)
    return scores.argmax(1)


def largest(logits: Tensor, count: int) -> Tensor:
    """Return each row's largest values, in falling order."""
    if count < logits.size(1):
        return logits.topk(count).values
    if logits.is_cpu:  # NumPy's sort is vectorised, and over ten times as fast
        return torch.from_numpy(np.sort(logits.numpy())).flip(1)
    return logits.sort(descending=True).values


def _noisy_logits(logits: Tensor, ranked: Tensor | None, filters: Filters) -> Tensor:
    uniform = ((derive(filters.keys, logits.size(1)).float() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    # The noise that wins comes from values near 0, where fp32 is finest.
    scores = logits - filters.temperature[:, None] * (-(-uniform).log1p()).log()
    return (
        scores if ranked is None else scores.where(logits >= _lowest(ranked, filters), -torch.inf)
    )


def _lowest(ranked: Tensor, filters: Filters) -> Tensor:
    """Return the lowest logit [rows, 1] that a row may draw. A row with no `ranks` keeps them all.

    Of its top `ranks`, a row keeps the fewest that make up `top_p`, and always the likeliest.
    """
    temperature, top_p, ranks, _ = (x[:, None] for x in filters)
    within = torch.arange(ranked.size(1), device=ranked.device) < ranks
    sums = (((ranked - ranked[:, :1]) / temperature.clamp(*TEMPERATURES)).exp() * within).cumsum(1)
    short = (sums < top_p * sums[:, -1:]) | (top_p == 1)
    last = short.sum(1, keepdim=True).minimum(ranks - 1).clamp(min=0)
    return ranked.gather(1, last).masked_fill(ranks == 0, -torch.inf)
