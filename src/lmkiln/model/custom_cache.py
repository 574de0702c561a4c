"""The caches of a user's own model, with and without its `cached_forward`. See `Cache`."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.model.custom import CustomModel
from lmkiln.model.protocol import Prompt

ACTIVATIONS = 16  # roughly the values that a layer holds for a token, in widths


class TokenCache:
    """It keeps only the tokens, and reads them all again for each new one."""

    def __init__(self, model: CustomModel) -> None:
        self.model, shape = model, model.shape
        self.tokens = torch.zeros(0, 0, dtype=torch.long, device=model.device)
        self.token_bytes = 4 * (ACTIVATIONS * shape.width + shape.vocab_size * (not model.chunked))

    def resize(self, rows: int, length: int) -> None:
        self.tokens = F.pad(
            self.tokens, (0, length - self.tokens.size(1), 0, rows - len(self.tokens))
        )

    def copy(self, sources: list[int], targets: list[int], length: int) -> None:
        self.tokens[targets] = self.tokens[sources]

    def prefill(self, prompts: Sequence[Prompt]) -> None:
        for row, tokens, _ in prompts:
            self.tokens[row, : len(tokens)] = self.tokens.new_tensor(tokens)

    def decode(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        rows = torch.arange(len(tokens), device=tokens.device)
        self.tokens[rows, positions] = tokens
        # The model is causal, so what follows a row's position changes nothing.
        return self.model.logits(self.model(self.tokens[rows, :length])[rows, positions])


class OwnCache:
    """The model's cache is opaque, so each row has its own, which is reused whole or not at all."""

    def __init__(self, model: CustomModel) -> None:
        self.model, self.rows = model, dict[int, tuple[int, Any]]()  # a length and a cache each
        self.token_bytes = 4 * 2 * model.shape.layers * model.shape.width  # as a transformer's

    def resize(self, rows: int, length: int) -> None:
        self.rows = {row: self.rows.get(row, (0, None)) for row in range(rows)}

    def copy(self, sources: list[int], targets: list[int], length: int) -> None:
        self.rows.update(zip(targets, [deepcopy(self.rows[row]) for row in sources], strict=True))

    def prefill(self, prompts: Sequence[Prompt]) -> None:
        for row, tokens, known in prompts:
            if self.rows[row][0] != known:
                self.rows[row], known = (0, None), 0
            if new := tokens[known:]:
                self._append(row, torch.tensor(new, device=self.model.device))

    def decode(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        return torch.stack([self._append(row, token) for row, token in enumerate(tokens[:, None])])

    def _append(self, row: int, tokens: Tensor) -> Tensor:
        length, cache = self.rows[row]
        logits, cache = self.model.module.eval().cached_forward(tokens[None].clone(), cache)
        self.rows[row] = length + len(tokens), cache
        return torch.as_tensor(logits)[0, -1].float()
