"""What a model keeps of a batch of sequences, to decode them a token at a time.

A cache has a row for each sequence. `prefill` reads prompts into rows, and `decode` appends a token
to each of the first rows.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol, cast

import torch
from torch import Tensor

from lmkiln.errors import LmkilnError
from lmkiln.model.custom import CustomModel, agree
from lmkiln.model.custom_cache import OwnCache, TokenCache
from lmkiln.model.pretrained import PretrainedModel
from lmkiln.model.pretrained_cache import KeyValueCache, StateCache
from lmkiln.model.protocol import PLAIN, Execution, Model, Prompt
from lmkiln.model.transformer import Transformer
from lmkiln.model.transformer_cache import TransformerCache
from lmkiln.pretrained import using_transformers


class Cache(Protocol):
    token_bytes: int  # the memory for one position of one row

    def resize(self, rows: int, length: int) -> None:
        """Change its size, and keep what fits."""

    def copy(self, sources: list[int], targets: list[int], length: int) -> None:
        """Copy the start of some rows to others. All are read before any is written."""

    def prefill(self, prompts: Sequence[Prompt]) -> None: ...

    def decode(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        """Put tokens [rows] at positions below `length`. Return logits [rows, vocab_size]."""


def new_cache(model: Model, context: int, execution: Execution = PLAIN) -> Cache:
    """Return a cache with no rows, for sequences of up to `context` tokens."""
    if isinstance(model, PretrainedModel):
        if model.cache_kind is None:
            kinds = (x for x in (KeyValueCache, StateCache) if _decodes_rightly(x, model))
            model.cache_kind = next(kinds, lambda model, _: TokenCache(model))
        return cast(Cache, model.cache_kind(model, execution))
    if isinstance(model, CustomModel):
        return OwnCache(model) if hasattr(model.module, "cached_forward") else TokenCache(model)
    return TransformerCache(cast(Transformer, model), context, execution)


@torch.no_grad()
def _decodes_rightly(kind: type[KeyValueCache | StateCache], model: PretrainedModel) -> bool:
    """Try a cache on two rows of unequal length, each of which is read in two parts."""
    ids = torch.arange(20, device=model.device).view(2, 10) * 37 % model.shape.vocab_size
    rows, (long, short) = torch.arange(2, device=model.device), ids.tolist()
    with suppress(LmkilnError), using_transformers("The cache fails"):
        (cache := kind(model, PLAIN)).resize(2, 10)
        cache.prefill([Prompt(0, long[:4], known=0), Prompt(1, short[:3], known=0)])
        cache.prefill([Prompt(0, long[:8], known=4), Prompt(1, short[:6], known=3)])
        for positions in rows.new_tensor([[8, 6], [9, 7]]):
            logits = cache.decode(ids[rows, positions], positions, 10)
        return agree(logits, model.logits(model(ids)[rows, positions]))
    return False


@torch.no_grad()
def decoded_logits(model: Model, ids: list[int], steps: int) -> Tensor:
    """Return the logits that follow `ids`, of which the last `steps` are decoded one at a time."""
    cache, start = new_cache(model, len(ids)), max(0, len(ids) - steps)
    cache.resize(1, len(ids))
    cache.prefill([Prompt(0, ids[:start], known=0)])
    for position in range(start, len(ids)):
        token, place = torch.tensor([[ids[position]], [position]], device=model.device)
        logits = cache.decode(token, place, position + 1)
    return logits[0]
