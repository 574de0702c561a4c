"""The built-in transformer's cache: each layer's keys and values, and each shift's last input.

The shifts' inputs are kept only for a row's last position. To go on from an earlier one, `prefill`
starts a few tokens before it. Each shift carries a missing predecessor one position further, so
after as many tokens as there are shifts, every value is right again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.kernels.attention import Attend, Mask, inference_attention
from lmkiln.kernels.block import Previous
from lmkiln.kernels.loss import capped_logits
from lmkiln.model.protocol import Execution, Prompt
from lmkiln.model.transformer import Transformer

CHUNK = 512  # new tokens of one prompt in a pass
PASS_TOKENS = 4096  # of all its prompts


@dataclass
class _AppendAndAttend:
    """Attention for one new token in each of the first rows."""

    keys: Tensor  # [rows, kv_heads, length, head_size]
    values: Tensor
    rows: Tensor
    positions: Tensor
    bias: Tensor  # [rows, 1, 1, length]: 0 for the keys that a token sees, and -inf for the rest

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.keys[self.rows, :, self.positions] = k[:, :, 0]
        self.values[self.rows, :, self.positions] = v[:, :, 0]
        rows, length = len(q), self.bias.size(-1)
        keys, values = self.keys[:rows, :, :length], self.values[:rows, :, :length]
        # The heads that share a key go in as several queries, so that no key is copied.
        grouped = q.reshape(rows, k.size(1), -1, q.size(-1))
        return F.scaled_dot_product_attention(grouped, keys, values, self.bias).reshape(q.shape)


@dataclass
class _Exchange:
    """The shift for one new token. Each call stores its input, and returns the one before."""

    lasts: list[Tensor]  # [rows, 1, ...], in the order of the calls
    calls: int = 0

    def __call__(self, x: Tensor) -> Tensor:
        last = self.lasts[self.calls]
        self.calls += 1
        before = last[: len(x)].clone()
        last[: len(x)] = x
        return before


@dataclass
class _Record:
    """The shift for prompts. It notes each call's input at every prompt's last position."""

    ends: tuple[Tensor, Tensor]  # the rows of the batch, and a position in each
    lasts: list[Tensor] = field(default_factory=list)

    def __call__(self, x: Tensor) -> Tensor:
        self.lasts.append(x[self.ends][:, None])
        return Previous()(x)


class TransformerCache:
    def __init__(self, model: Transformer, context: int, execution: Execution) -> None:
        model.lengthen(context)
        self.model, self.execution, shape = model, execution, model.shape
        # Prompts come in too many shapes to compile.
        self._uncompiled = replace(Execution(), dtype=execution.dtype, block=execution.block)
        size, dtype = (0, shape.kv_heads, 0, shape.head_size), execution.dtype
        self.layers = [  # the keys and the values; a convolution has neither
            []
            if shape.is_convolution(n)
            else [torch.zeros(size, dtype=dtype, device=model.device) for _ in "kv"]
            for n in range(shape.layers)
        ]
        self.token_bytes = 2 * shape.attention_layers * shape.qkv_rows[1] * dtype.itemsize
        zero = torch.zeros(1, dtype=torch.long, device=model.device)
        shifts = [_Record((zero, zero)) for _ in range(1 + shape.layers)]
        if shape.architecture.shifts:  # a trial pass shows what they keep
            model(zero[None], self._uncompiled, shifts=shifts)
        self.lasts = [shift.lasts for shift in shifts]
        self.overlap = sum(map(len, self.lasts))

    def resize(self, rows: int, length: int) -> None:
        for layer in self.layers:  # one at a time, so that the cache is never held twice
            layer[:] = [
                F.pad(x, (0, 0, 0, length - x.size(2), 0, 0, 0, rows - len(x))) for x in layer
            ]
        for lasts in self.lasts:
            lasts[:] = [F.pad(x, (0, 0) * (x.ndim - 1) + (0, rows - len(x))) for x in lasts]

    def copy(self, sources: list[int], targets: list[int], length: int) -> None:
        source, target = torch.tensor([sources, targets], device=self.model.device)
        for x in (x[:, :, :length] for layer in self.layers for x in layer):
            x[target] = x[source]
        for x in (x for lasts in self.lasts for x in lasts):
            x[target] = x[source]

    def prefill(self, prompts: Sequence[Prompt]) -> None:
        for row in (prompt.row for prompt in prompts if not prompt.tokens):
            for last in (x for lasts in self.lasts for x in lasts):
                last[row] = 0
        left = [prompt for prompt in prompts if self._unread(prompt)]
        while left:
            chunks = [Prompt(row, tokens[: known + CHUNK], known) for row, tokens, known in left]
            for batch in self._batches(chunks):
                self._read(batch)
            left = [
                x._replace(known=x.known + CHUNK) for x in left if x.known + CHUNK < len(x.tokens)
            ]

    def _unread(self, prompt: Prompt) -> list[int]:
        return prompt.tokens[max(0, prompt.known - self.overlap) :]

    def _batches(self, prompts: list[Prompt]) -> Iterator[list[Prompt]]:
        """Batch prompts of about the same length, the longest first."""
        prompts = sorted(prompts, key=lambda prompt: -len(self._unread(prompt)))
        while prompts:
            longest = len(self._unread(prompts[0]))
            first = prompts[: max(1, PASS_TOKENS // longest)]
            yield (batch := [x for x in first if 2 * len(self._unread(x)) >= longest])
            del prompts[: len(batch)]

    def _read(self, prompts: list[Prompt]) -> None:
        """Run one pass over prompts that are padded on the right."""
        tensor = partial(torch.tensor, device=self.model.device)
        texts, length = list(map(self._unread, prompts)), max(len(x.tokens) for x in prompts)
        tokens = tensor([text + [0] * (len(texts[0]) - len(text)) for text in texts])
        rows, known, ends = tensor([(x.row, x.known, len(x.tokens)) for x in prompts]).unbind(1)
        starts = (known - self.overlap).clamp(min=0)
        places = starts[:, None] + torch.arange(tokens.size(1), device=tokens.device)
        batch, time = ((places >= known[:, None]) & (places < ends[:, None])).nonzero().unbind(1)
        new_rows, new_places = rows[batch], places[batch, time]
        places = places.clamp(max=length - 1)
        every = torch.arange(length, device=tokens.device)
        allowed = {window: _visible(places, every, window) for window in set(self.model.windows)}

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            for kept, new in zip(self.layers[layer], (k, v), strict=True):
                kept[new_rows, :, new_places] = new[batch, :, time]
            keys, values = (kept[rows, :, :length] for kept in self.layers[layer])
            return inference_attention(q, keys, values, allowed[self.model.windows[layer]])

        last = torch.arange(len(rows), device=rows.device), ends - starts - 1
        attends = [partial(attend, layer) for layer in range(len(self.layers))]
        shifts = [_Record(last) for _ in self.lasts]
        self.model(tokens, self._uncompiled, positions=places, attends=attends, shifts=shifts)
        for lasts, shift in zip(self.lasts, shifts, strict=True):
            for kept, new in zip(lasts, shift.lasts, strict=True):
                kept[rows] = new

    def decode(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        model, execution, places = self.model, self.execution, positions[:, None]
        rows, keys = (torch.arange(n, device=tokens.device) for n in (len(tokens), length))
        bias_of = execution.fuse(_bias)
        biases = {size: bias_of(places, keys, size, execution.dtype) for size in set(model.windows)}
        attends: list[Attend] = [
            _AppendAndAttend(layer[0], layer[1], rows, positions, biases[window])
            if layer
            else inference_attention  # which a convolution never calls
            for layer, window in zip(self.layers, model.windows, strict=True)
        ]
        shifts = [_Exchange(lasts) for lasts in self.lasts]
        hidden = model(tokens[:, None], execution, positions=places, attends=attends, shifts=shifts)
        head = model.head_weight, model.shape.vocab_size, model.softcap
        return capped_logits(hidden[:, 0], *head, execution.block.linear)


def _visible(positions: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Return which keys those positions [rows, time] see, as [rows, 1, time, keys]."""
    return Mask(len(keys), window).allows(keys, None, positions[:, None, :, None], keys)


def _bias(positions: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    return torch.where(_visible(positions, keys, window), 0, -torch.inf).to(dtype)
