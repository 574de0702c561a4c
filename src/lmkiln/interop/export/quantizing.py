"""Weights in fewer bits, by the gguf package's quantizers, and the loss that this costs."""

import copy
from collections.abc import Mapping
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
from lmkiln.interop.hf_config import FAMILIES
from lmkiln.interop.hf_weights import hf_weights, renamed
from lmkiln.model.protocol import Model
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
        raise LmkilnError(f"{name} has weights too large for {kind.name}. Do not quantize it.")
    return gguf.quantize(weight.detach().contiguous().numpy(), kind)


@torch.no_grad()
def rounded_copy(
    model: Model, gguf_names: dict[str, str] | None, quantization: Quantization
) -> Model:
    """Return the model as a runtime reads it back: from a GGUF file, or else all in f16."""
    model = copy.deepcopy(model)
    views: Mapping[str, Tensor] = dict(model.named_parameters())
    if isinstance(model, Transformer) and model.shape.arch in FAMILIES:
        if model.shape.arch == "lfm2":  # fold its norm in, so that each exported tensor is a view
            model.embedding.copy_(model.embedding_norm(model.embedding))
            model.embedding_norm = torch.nn.Identity()
        views = renamed(model, gguf_names) if gguf_names else hf_weights(model)
    for name, view in views.items():
        kind = tensor_kind(name, view, quantization) if gguf_names else Kind.F16
        view.copy_(torch.from_numpy(np.array(gguf.dequantize(quantized(name, view, kind), kind))))
    return model


@dataclass(frozen=True)
class Cost:
    """What quantizing loses, in nats a token."""

    loss_before: float
    loss: float
    divergence: float  # KL from the original's predictions, which is far less noisy
    tokens: int


@torch.no_grad()
def quantizing_cost(model: Model, after: Model, tokenizer: Tokenizer, text: str | None) -> Cost:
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
