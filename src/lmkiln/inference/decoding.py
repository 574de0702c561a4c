"""Generate tokens: `prefill` reads a prompt, `decode` appends to it, and `sample` draws one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from lmkiln.console import warn
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.discovery import discover
from lmkiln.hardware.machine import Machine
from lmkiln.hardware.process import keep_freed_memory
from lmkiln.model.protocol import Model

Cache = object  # what a model keeps of a sequence's tokens; only the model reads it


def prefill(model: Model, tokens: Sequence[int]) -> tuple[Tensor, Cache]:
    """Start a sequence. Return the logits [vocab_size] of its next token, and its cache."""
    return decode(model, None, tokens)


@torch.no_grad()
def decode(model: Model, cache: Cache, tokens: Sequence[int]) -> tuple[Tensor, Cache]:
    """Append tokens that fit in the context. The logits are returned on the CPU."""
    logits, cache = model.next_logits(torch.tensor([tokens], device=model.device), cache)
    return logits.cpu(), cache


class Decoder:
    """One sequence of any length. When the context is full, it restarts from the last half."""

    def __init__(self, model: Model) -> None:
        self.model, self.seen = model, list[int]()
        self._cache: Cache = None

    def feed(self, tokens: Sequence[int]) -> Tensor:
        """Append tokens, and return the logits [vocab_size] of the next one, on the CPU."""
        self.seen += tokens
        shape, keep = self.model.shape, len(self.seen)
        if keep > shape.context:
            keep = min(shape.context, max(len(tokens), shape.context // 2))
        if shape.has_boundaries and shape.end_of_text in tokens:  # a new document
            keep = min(keep, self.seen[::-1].index(cast(int, shape.end_of_text)) + 1)
        if keep < len(self.seen) or self._cache is None:
            self.seen = self.seen[-keep:]
            logits, self._cache = prefill(self.model, self.seen)
        else:
            logits, self._cache = decode(self.model, self._cache, tokens)
        return logits


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 takes the likeliest
    top_k: int = 0  # 0 is all
    top_p: float = 1.0
    seed: int = 0


def sample(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    """Draw a token. The draw is made on the CPU, so a seed means the same on every device."""
    if sampling.temperature == 0:
        return int(logits.argmax())
    if 0 < sampling.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[-1], -torch.inf)
    weights = ((logits.double() - logits.max()) / sampling.temperature).exp()
    if sampling.top_p < 1:  # keep the fewest that make up top_p, and always the likeliest
        ranked, ids = weights.sort(descending=True, stable=True)
        enough = ranked.cumsum(0) >= sampling.top_p * ranked.sum()
        weights[ids[1:][enough[:-1]]] = 0
    return int(torch.multinomial(weights, 1, generator=generator))


def generate(
    model: Model,
    prompt: Sequence[int],
    sampling: Sampling,
    vocab_size: int | None = None,
    watch: Callable[[Tensor, int], object] | None = None,
) -> Iterator[int]:
    """Continue a non-empty prompt for as long as the caller reads.

    `vocab_size` is the tokenizer's, since a pretrained model's embedding may have unused rows.
    `watch` is called with each token and the logits that it was drawn from.
    """
    decoder, generator = Decoder(model), torch.Generator().manual_seed(sampling.seed)
    logits = decoder.feed(prompt)
    while True:
        token = sample(logits[:vocab_size], sampling, generator)
        if watch:
            watch(logits, token)
        yield token
        logits = decoder.feed([token])


def inference_machine() -> Machine:
    """Describe the machine, and let this process use all its cores."""
    machine = discover()
    for problem in machine.problems:
        warn(problem)
    torch.set_num_threads(machine.cores)
    keep_freed_memory()
    return machine


def inference_rank() -> Rank:
    return Rank(torch.device(inference_machine().best_device))
