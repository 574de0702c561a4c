"""The caches of a model that runs on transformers' code. See `Cache`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.model.custom_cache import OwnCache
from lmkiln.model.pretrained import PretrainedModel
from lmkiln.model.protocol import Execution, Prompt


class KeyValueCache:
    """For a model that keeps only attention's keys and values. It decodes all rows together.

    The model is given them padded on the left, as `generate` gives them, so it makes its own masks.
    """

    def __init__(self, model: PretrainedModel, execution: Execution) -> None:
        self.model, self.execution = model, execution
        self.running: Any = None  # transformers' cache for the next step, if the rows go on
        self.next_positions: list[int] = []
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
        for row, tokens, known in prompts:
            if new := tokens[known:]:
                past = self._cache_of([x[row : row + 1, :known] for x in self.stored if known])
                _, tensors = self._run(torch.tensor([new], device=self.model.device), past)
                for x, found in zip(self.stored, tensors, strict=True):
                    x[row, known : len(tokens)] = found[0, :, known:].transpose(0, 1)
        self.running = None

    def decode(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        rows, wanted = torch.arange(len(tokens), device=tokens.device), positions.tolist()
        places = positions[:, None] + torch.arange(-max(wanted), 1, device=tokens.device)
        if self.running is None or wanted != self.next_positions:
            before = rows[:, None], places[:, :-1].clamp(min=0)
            self.running = self._cache_of([x[before] for x in self.stored if max(wanted)])
        inputs = {"attention_mask": (places >= 0).long(), "position_ids": positions[:, None]}
        logits, tensors = self._run(tokens[:, None], self.running, **inputs)
        for x, found in zip(self.stored, tensors, strict=True):
            x[rows, positions] = found[:, :, -1]
        self.next_positions = [position + 1 for position in wanted]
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
