"""model.bin and tokenizer.bin, for llama2.c's run.c."""

import struct
from pathlib import Path

import torch
from torch import Tensor

from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.interop.export.gguf_file import gguf_weights
from lmkiln.interop.export.tokenizer import SPACE, UNMERGED, scored_pieces, tokenizer_json
from lmkiln.model.transformer import Transformer

NORM_EPS = 1e-5  # fixed in run.c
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
    texts = [x.replace(SPACE, " ").encode() for x in (*pieces.texts, *(f"<{n}>" for n in spare))]
    with (folder / "tokenizer.bin").open("wb") as file:
        file.write(struct.pack("<i", max(map(len, texts))))
        for text, score in zip(texts, pieces.scores + [UNMERGED] * len(spare), strict=True):
            file.write(struct.pack("<fi", score, len(text)) + text)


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
