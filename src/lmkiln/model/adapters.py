"""Arithmetic on stored weights: stacking adapters, merging them, and adding tokens to tables."""

from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.errors import LmkilnError
from lmkiln.model.layers import LORA_SCALE
from lmkiln.model.shape import Shape

Weights = dict[str, Tensor]
TABLES = ("embedding", "head", "value_embeddings")  # those with a row for each token
ALIKE = 0.99  # the cosine of two rows


def is_table(shape: Shape, name: str) -> bool:
    return name in shape.pretrained.tables if shape.pretrained else name.partition(".")[0] in TABLES


def stacked(files: Iterable[Mapping[str, Tensor]]) -> Weights:
    """Lay each file over those before it. Two adapters of one matrix become one of both ranks."""
    weights: Weights = {}
    for name, values in (item for file in files for item in file.items()):
        if ".lora_" in name and name in weights:
            values = torch.cat((weights[name], values), dim=int(name.endswith("lora_out")))
        weights[name] = values
    return weights


def adapters_in(weights: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Return each adapter's two factors, [rank, inputs] and [outputs, rank], by its matrix."""
    owners = (name.removesuffix(".lora_in") for name in weights if name.endswith(".lora_in"))
    return {f"{x}.weight": (weights[f"{x}.lora_in"], weights[f"{x}.lora_out"]) for x in owners}


def merged(weights: Mapping[str, Tensor], name: str) -> Tensor:
    """Return a weight, with any adapter added to it."""
    if (owner := name.removesuffix(".weight")) + ".lora_in" not in weights:
        return weights[name]
    factors = weights[f"{owner}.lora_out"], weights[f"{owner}.lora_in"]
    return torch.addmm(weights[name], *factors, alpha=LORA_SCALE)


def look_alikes(shape: Shape, weights: Mapping[str, Tensor], token: int) -> list[int]:
    """Find the other tokens with nearly its row of the head, as those that never occurred have."""
    names = shape.pretrained.tables if shape.pretrained else ("head", "embedding")
    head = next(weights[name] for name in names if name in weights)
    lengths = head.norm(dim=1)
    is_alike = head @ head[token] >= ALIKE * lengths * lengths[token]
    return [other for other in is_alike.nonzero()[:, 0].tolist() if other != token]


def with_tokens(
    shape: Shape, weights: Mapping[str, Tensor], vocab_size: int, new: list[int], like: int
) -> tuple[Shape, Weights]:
    """Return the shape and the tables in which the `new` tokens are copies of the token `like`."""
    if shape.is_custom and vocab_size > shape.vocab_size:
        raise LmkilnError(
            f"{shape.arch} has no rows for ChatML's tokens, and lmkiln cannot add any to a model "
            "of your own. Train its tokenizer, with tokenizer.chat_tokens=true."
        )
    if shape.is_custom or not new:
        return shape, {}
    if added := max(0, vocab_size - shape.vocab_size):
        sized = (shape.bigram_tokens or shape.vocab_size) if shape.bigram_rows else None
        shape = shape.model_copy(update={"vocab_size": vocab_size, "bigram_tokens": sized})
    tables = {
        name: F.pad(x, (0, 0, 0, added)[-2 * x.ndim :])
        for name, x in weights.items()
        if is_table(shape, name)
    }
    for table in tables.values():
        table[new] = table[like].clone()
    return shape, tables
