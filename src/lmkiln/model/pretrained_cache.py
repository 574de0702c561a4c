"""The caches of a model that runs on transformers' code. See `Cache`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.model.custom_cache import OwnCache
from lmkiln.model.pretrained import PretrainedModel
from lmkiln.model.protocol import Execution, Prompt

PREFILL_TOKENS = 2048  # in one pass, unless a single prompt has more


class KeyValueCache:
    """For a model that keeps only attention's keys and values. It decodes all rows together.

    The model is given them padded on the left, as `generate` gives them, so it makes its own masks.
    """

    def __init__(self, model: PretrainedModel, execution: Execution) -> None:
        self.model, self.execution = model, execution
        self.running: Any = None  # transformers' cache for the next step, if the rows go on
        self.ends: list[int] = []  # the lengths of its rows
        self.stored: list[Tensor] = []  # each layer's keys and values, [rows, length, heads, size]
        first = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        _, tensors = self._run(first, self._cache_of([]))
        self.stored = [x.transpose(1, 2)[:0] for x in tensors]
        self.token_bytes = 2 * sum(x.nbytes for x in tensors)  # with the running copy

    def resize(self, rows: int, length: int) -> None:
        self.running = None
        for n, x in enumerate(self.stored):
            self.stored[n] = F.pad(x, (0, 0, 0, 0, 0, length - x.size(1), 0, rows - len(x)))

    def copy(self, sources: list[int], targets: list[int], length: int) -> None:
        self.running = None
        for x in self.stored:
            x[targets, :length] = x[sources, :length]

    def prefill(self, prompts: Sequence[Prompt]) -> None:
        """Read the prompts in batches of like length. The shorter ones read some tokens again."""
        self.running, device = None, self.model.device
        left = sorted(prompts, key=lambda x: x.known - len(x.tokens))
        while left and (width := len(left[0].tokens) - left[0].known):
            count = max(1, PREFILL_TOKENS // width)
            batch = [x for x in left[:count] if 2 * (len(x.tokens) - x.known) > width]
            tokens = torch.tensor([([0] * width + x.tokens)[-width:] for x in batch], device=device)
            rows = torch.tensor([x.row for x in batch], device=device)
            self._append(rows, tokens, [len(x.tokens) for x in batch])
            self.running, left = None, left[len(batch) :]

    def decode(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        if (starts := positions.tolist()) != self.ends:
            self.running = None
        rows = torch.arange(len(tokens), device=tokens.device)
        return self._append(rows, tokens[:, None], [start + 1 for start in starts])

    def _append(self, rows: Tensor, tokens: Tensor, ends: list[int]) -> Tensor:
        """Read tokens [rows, width] that end at those lengths. Returns the last one's logits."""
        width, self.ends = tokens.size(1), ends
        # Each row's positions, which are negative where it is padded.
        places = rows.new_tensor(ends)[:, None] + torch.arange(-max(ends), 0, device=rows.device)
        before, new = places[:, :-width].clamp(min=0), places[:, -width:]
        if self.running is None:
            past = [x[rows[:, None], before] for x in self.stored if before.size(1)]
            self.running = self._cache_of(past)
        inputs = {"attention_mask": (places >= 0).long(), "position_ids": new.clamp(min=0)}
        logits, tensors = self._run(tokens, self.running, **inputs)
        row, column = (new >= 0).nonzero(as_tuple=True)
        target, source = (rows[row], new[row, column]), column - width
        for x, found in zip(self.stored, tensors, strict=True):
            x[target] = found[row, :, source]
        return logits[:, -1].float()

    def _cache_of(self, tensors: list[Tensor]) -> Any:
        from transformers import DynamicCache

        cache = DynamicCache()  # without a config, it keeps what lies outside a sliding window too
        for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            cache.update(keys.transpose(1, 2), values.transpose(1, 2), layer)
        return cache

    def _run(self, tokens: Tensor, cache: Any, **inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        with self.model.decoding(self.execution):
            logits, _ = self.model.module.cached_forward(tokens, cache, **inputs)
        return logits, [x for layer in cache.layers for x in (layer.keys, layer.values)]


class StateCache(OwnCache):
    """For a model with another kind of state, such as Mamba. It decodes one row at a time."""

    model: PretrainedModel

    def __init__(self, model: PretrainedModel, execution: Execution) -> None:
        super().__init__(model)
        self.execution = execution

    def _append(self, row: int, tokens: Tensor) -> Tensor:
        with self.model.decoding(self.execution):  # many go on from a state only token by token
            for piece in tokens.split(1 if self.rows[row][0] else len(tokens)):
                logits = super()._append(row, piece)
        return logits
