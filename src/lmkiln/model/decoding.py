"""Token-by-token generation with a key-value cache."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lmkiln.kernels.attention import inference_attention
from lmkiln.model.transformer import Transformer


class _LayerCache:
    """Attention that keeps the keys and values it is given, and attends to all of them."""

    def __init__(self, model: Transformer) -> None:
        shape = model.shape
        size = (2, 1, shape.kv_heads, shape.context, shape.head_size)
        self.keys, self.values = torch.zeros(size, device=model.device)
        self.length = 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        start, end = self.length, self.length + k.size(2)
        self.keys[:, :, start:end], self.values[:, :, start:end] = k, v
        self.length = end
        return inference_attention(q, self.keys[:, :, :end], self.values[:, :, :end])


class Decoder:
    """One growing sequence. When the context is full, it starts over from the last half."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.caches = [_LayerCache(model) for _ in model.blocks]
        self.window: list[int] = []

    @torch.no_grad()
    def feed(self, tokens: Sequence[int]) -> Tensor:
        """Append tokens, and return the logits [vocab_size] of the next one, on the CPU."""
        context, start = self.model.shape.context, len(self.window)
        self.window += tokens
        if len(self.window) > context:
            keep = min(context, max(len(tokens), context // 2))
            self.window, start = self.window[-keep:], 0
            for cache in self.caches:
                cache.length = 0
        new = torch.tensor([self.window[start:]], device=self.model.device)
        hidden = self.model(new, start=start, caches=self.caches)
        return self.model.logits(hidden[0, -1]).cpu()


def choose(logits: Tensor, temperature: float, top_k: int, generator: torch.Generator) -> int:
    """Draw a token. The draw is made on the CPU, so a seed means the same on every device."""
    if temperature == 0:
        return int(logits.argmax())
    if 0 < top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    weights = ((logits.double() - logits.max()) / temperature).exp()
    return int(torch.multinomial(weights, 1, generator=generator))


def generate(
    model: Transformer, prompt: Sequence[int], temperature: float, top_k: int, seed: int
) -> Iterator[int]:
    """Continue a non-empty prompt for as long as the caller reads."""
    decoder, generator = Decoder(model), torch.Generator().manual_seed(seed)
    logits = decoder.feed(prompt)
    while True:
        token = choose(logits, temperature, top_k, generator)
        yield token
        logits = decoder.feed([token])
