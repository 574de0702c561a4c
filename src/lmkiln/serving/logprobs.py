"""The log-probabilities of a completion's tokens, in the shape of OpenAI's completions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.model.build import Model

LOGIT_ROWS = 256


class LogProbs:
    """They are the model's own, before any temperature."""

    def __init__(self, tokenizer: Tokenizer, alternatives: int) -> None:
        self.tokenizer, self.alternatives = tokenizer, alternatives
        self._names = {n: name for name, n in tokenizer.special_ids.items()}
        self._entries: list[tuple[str, float | None, dict[str, float] | None, int]] = []
        self._offset = 0

    @torch.no_grad()
    def add_prompt(self, model: Model, ids: Sequence[int]) -> None:
        """Add a prompt's tokens. Nothing predicts its first."""
        self._append(ids[0], None, None)
        if len(ids) > 1:
            hidden = model(torch.tensor([ids[:-1]], device=model.device))[0]
            rows = (row for part in hidden.split(LOGIT_ROWS) for row in model.logits(part).cpu())
            for logits, token in zip(rows, ids[1:], strict=True):
                self.add(logits, token)

    def add(self, logits: Tensor, token: int) -> None:
        values = logits.log_softmax(-1)
        likeliest = values[: self.tokenizer.vocab_size].topk(self.alternatives).indices.tolist()
        top: dict[str, float] = {}
        for other in (*likeliest, token):  # parts of a character read alike: the likeliest stands
            top.setdefault(self._text(other), float(values[other]))
        self._append(token, float(values[token]), top)

    def take(self) -> dict[str, list[Any]]:
        """Return what has been added since the last call."""
        entries, self._entries = self._entries, []
        keys = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {key: [entry[n] for entry in entries] for n, key in enumerate(keys)}

    def _append(self, token: int, value: float | None, top: dict[str, float] | None) -> None:
        self._entries.append((text := self._text(token), value, top, self._offset))
        self._offset += 0 if token in self._names else len(text)

    def _text(self, token: int) -> str:
        if token in self._names:
            return self._names[token]
        anchor = self.tokenizer.encode("a")  # some drop the space before a first word
        return self.tokenizer.decode([*anchor, token]).removeprefix(self.tokenizer.decode(anchor))
