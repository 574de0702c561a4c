"""Generate tokens: `prefill` reads a prompt, `decode` appends to it, and `sample` draws one."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.kernels.attention import inference_attention
from lmkiln.kernels.masks import Mask
from lmkiln.model.build import Model
from lmkiln.model.transformer import Transformer

FIRST_CAPACITY = 256  # positions in a cache, which grows: a context may be of 128K


class _LayerCache:
    """Attention that keeps the keys and values it is given, and attends to all of them."""

    def __init__(self, model: Transformer, window: int | None) -> None:
        shape, self.window = model.shape, window
        self.context = shape.context
        size = (2, 1, shape.kv_heads, min(shape.context, FIRST_CAPACITY), shape.head_size)
        self.keys, self.values = torch.empty(size, device=model.device)
        self.length = 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        start, end = self.length, self.length + k.size(2)
        if end > self.keys.size(2):
            more = (0, 0, 0, min(2 * end, self.context) - self.keys.size(2))
            self.keys, self.values = F.pad(self.keys, more), F.pad(self.values, more)
        self.keys[:, :, start:end], self.values[:, :, start:end] = k, v
        self.length = end
        allowed = None
        if self.window is not None:
            keys = torch.arange(end, device=q.device)
            allowed = Mask(end, self.window).allows(keys, None, keys[start:, None], keys)
        return inference_attention(q, self.keys[:, :, :end], self.values[:, :, :end], allowed)


class _ShiftCache:
    """A token shift that keeps the last position of each tensor that a forward pass shifts."""

    def __init__(self) -> None:
        self.last: deque[Tensor] = deque()  # in the order in which the next pass needs them
        self.continues = False

    def __call__(self, x: Tensor) -> Tensor:
        first = self.last.popleft() if self.continues else torch.zeros_like(x[:, :1])
        self.last.append(x[:, -1:])
        return torch.cat((first, x[:, :-1]), dim=1)


class Cache:
    """What a model has computed for the tokens of one sequence."""

    def __init__(self, model: Model) -> None:
        self.tokens: list[int] = []
        self.layers, self.shift = [], _ShiftCache()
        self.custom: object = None  # whatever a user's `cached_forward` returns
        if isinstance(model, Transformer):
            self.layers = [_LayerCache(model, window) for window in model.windows]


def prefill(model: Model, tokens: Sequence[int]) -> tuple[Tensor, Cache]:
    """Start a sequence, and return the logits [vocab_size] of its next token, on the CPU."""
    return decode(model, cache := Cache(model), tokens), cache


@torch.no_grad()
def decode(model: Model, cache: Cache, tokens: Sequence[int]) -> Tensor:
    """Append tokens that fit in the context, and return the next one's logits, on the CPU."""
    start, new = len(cache.tokens), torch.tensor([tokens], device=model.device)
    cache.tokens += tokens
    if isinstance(model, Transformer):
        cache.shift.continues, places = start > 0, slice(start, len(cache.tokens))
        hidden = model(new, positions=places, attends=cache.layers, shift=cache.shift)
    elif hasattr(model.module, "cached_forward"):
        logits, cache.custom = model.module.eval().cached_forward(new, cache.custom)
        return torch.as_tensor(logits)[0, -1].float().cpu()
    else:
        hidden = model(torch.tensor([cache.tokens], device=model.device))
    return model.logits(hidden[0, -1]).cpu()


class Decoder:
    """One sequence of any length. When the context is full, it restarts from the last half."""

    def __init__(self, model: Model) -> None:
        self.model, self.cache = model, Cache(model)

    @property
    def seen(self) -> list[int]:
        return self.cache.tokens

    def feed(self, tokens: Sequence[int]) -> Tensor:
        """Append tokens, and return the logits [vocab_size] of the next one, on the CPU."""
        shape, whole = self.model.shape, [*self.seen, *tokens]
        if (keep := len(whole)) > shape.context:
            keep = min(shape.context, max(len(tokens), shape.context // 2))
        if shape.architecture.documents and shape.end_of_text in tokens:  # a new document
            keep = min(keep, whole[::-1].index(cast(int, shape.end_of_text)) + 1)
        if keep == len(whole):
            return decode(self.model, self.cache, tokens)
        logits, self.cache = prefill(self.model, whole[-keep:])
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
