"""Weights in fewer bits, by the gguf package's quantizers, and the loss that this costs."""

import copy
from dataclasses import dataclass
from itertools import islice
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.data.corpus.demo import demo_documents
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.interop.export.config import Quantization
from lmkiln.model.transformer import Transformer

Kind = gguf.GGMLQuantizationType
BLOCK = 32  # weights in a row that share a scale
MEASURED_TOKENS, WINDOW = 4096, 512


def tensor_kind(name: str, weight: Tensor, quantization: Quantization) -> Kind:
    """Choose how GGUF stores a tensor. As in llama.cpp, only large matrices lose bits."""
    is_small = weight.ndim < 2 or name.endswith(("position_embd.weight", "shortconv.conv.weight"))
    if quantization == "none" or is_small:
        return Kind.F32
    if quantization == "f16" or weight.size(1) % BLOCK:
        return Kind.F16
    is_table = name in ("token_embd.weight", "output.weight")  # 4 bits harm these most
    return Kind.Q8_0 if quantization == "q8_0" or is_table else Kind.Q4_0


def quantized(name: str, weight: Tensor, kind: Kind) -> NDArray[Any]:
    if kind != Kind.F32 and weight.abs().max() > torch.finfo(torch.float16).max:
        raise LmkilnError(
            f"{name} has weights too large for {kind.name}. Export without quantizing."
        )
    return gguf.quantize(weight.detach().contiguous().numpy(), kind)


def rounded(name: str, weight: Tensor, kind: Kind) -> Tensor:
    """Return the values that a runtime reads back."""
    return torch.from_numpy(np.array(gguf.dequantize(quantized(name, weight, kind), kind)))


@torch.no_grad()
def writable_copy(model: Transformer) -> Transformer:
    """Copy a model so that each exported tensor is a view: LFM2's norm is folded into its table."""
    model = copy.deepcopy(model)
    if model.shape.arch == "lfm2":
        model.embedding.copy_(model.embedding_norm(model.embedding))
        model.embedding_norm = torch.nn.Identity()
    return model


@dataclass(frozen=True)
class Cost:
    """In nats a token."""

    loss_before: float
    loss: float
    divergence: float  # Kullback-Leibler's, from the original's predictions; it has far less noise
    tokens: int


@torch.no_grad()
def quantizing_cost(
    model: Transformer, after: Transformer, tokenizer: Tokenizer, text: str | None
) -> Cost:
    """Compare two models on the start of a text, or of the demo's speeches."""
    documents = [text] if text else islice(demo_documents(), 8)
    share = MEASURED_TOKENS if text else MEASURED_TOKENS // 8
    ids = [
        i for x in documents for i in tokenizer.encode_document(x[: 20 * share])[:share].tolist()
    ]
    window, sums = min(WINDOW, model.shape.context), torch.zeros(3, dtype=torch.float64)
    for start in range(0, len(ids) - 1, window):
        row = torch.tensor([ids[start : start + window + 1]])
        old, new = (m.logits(m(row[:, :-1]))[0].log_softmax(-1) for m in (model, after))
        losses = [-x.gather(1, row[0, 1:, None]).sum() for x in (old, new)]
        sums += torch.stack([*losses, (old.exp() * (old - new)).sum()])
    before, loss, divergence = (sums / (len(ids) - 1)).tolist()
    return Cost(before, loss, max(0, divergence), len(ids) - 1)
