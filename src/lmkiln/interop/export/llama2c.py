"""model.bin and tokenizer.bin, for llama2.c's run.c."""

import math
import struct
from pathlib import Path

import torch
from torch import Tensor

from lmkiln.console import warn
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.interop.export.differences import Comparison, Runtime
from lmkiln.interop.export.gguf_file import gguf_weights
from lmkiln.interop.export.llama_cpp import merged
from lmkiln.interop.export.tokenizer import BYTES, SPACE, UNMERGED, scored_pieces, tokenizer_json
from lmkiln.model.transformer import Transformer

NORM_EPS = 1e-5  # fixed in run.c
BEGIN, FIRST_BYTE = 1, 3  # so are these ids. It also stops at BEGIN
# Under GGUF's names, in the file's order. Each is stored for all the layers together.
BLOCK = (
    *("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output"),
    *("ffn_norm", "ffn_gate", "ffn_down", "ffn_up"),
)
INTO_RESIDUAL = ("token_embd", "attn_output", "ffn_down")


def write_llama2c(model: Transformer, tokenizer: Tokenizer, history: str, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    _write_model(model, folder / "model.bin")
    pieces = scored_pieces(tokenizer_json(tokenizer))
    assert pieces
    spare = range(len(pieces.texts), model.shape.vocab_size)
    texts = [x.replace(SPACE, " ") for x in (*pieces.texts, *(f"<{n}>" for n in spare))]
    scores = pieces.scores + [UNMERGED] * len(spare)
    with (folder / "tokenizer.bin").open("wb") as file:
        file.write(struct.pack("<i", max(len(text.encode()) for text in texts)))
        for data, score in zip(map(str.encode, texts), scores, strict=True):
            file.write(struct.pack("<fi", score, len(data)) + data)
    comparison, runtime = Comparison(tokenizer), _runtime(texts, scores)
    for said in (comparison.of_tokens(runtime), comparison.of_ends(runtime.name, [BEGIN])):
        if said:
            warn(said)


def _runtime(texts: list[str], scores: list[float]) -> Runtime:
    """Return a model of run.c's tokenizer, which has no added tokens and no chat template."""
    ids = {text: n for n, text in enumerate(texts)}
    ranks = {text: -score for text, score in zip(texts, scores, strict=True) if score > UNMERGED}

    def encode(text: str) -> list[int]:
        parts = merged(f" {text}", lambda left, right: ranks.get(left + right, math.inf))
        each = ([ids[x]] if x in ids else [FIRST_BYTE + byte for byte in x.encode()] for x in parts)
        return [BEGIN, *(n for own in each for n in own)]

    def decode(tokens: list[int]) -> str:
        data = (bytes([n - FIRST_BYTE]) if texts[n] in BYTES else texts[n].encode() for n in tokens)
        return b"".join(data).decode(errors="replace")

    return Runtime("llama2.c", encode, decode)


def _write_model(model: Transformer, path: Path) -> None:
    shape, weights = model.shape, gguf_weights(model)
    # A residual stream scaled so gives the model's own norms under run.c's epsilon.
    scale = (NORM_EPS / model.architecture.norm_eps) ** 0.5

    def weight(name: str) -> Tensor:
        return weights[f"{name}.weight"] * (scale if name.endswith(INTO_RESIDUAL) else 1)

    is_shared = model.head is None and scale == 1
    tensors = [
        weight("token_embd"),
        *(weight(f"blk.{layer}.{name}") for name in BLOCK for layer in range(shape.layers)),
        weight("output_norm"),
        model.rotary,  # run.c skips these two tables, and older readers use them
        *([] if is_shared else [model.head_weight[: shape.vocab_size]]),
    ]
    sizes = (shape.width, shape.mlp_width, shape.layers, shape.heads, shape.kv_heads)
    vocab_size = shape.vocab_size if is_shared else -shape.vocab_size
    with path.open("wb") as file, torch.no_grad():
        file.write(struct.pack("<7i", *sizes, vocab_size, shape.context))
        file.writelines(tensor.numpy().astype("<f4").tobytes() for tensor in tensors)
