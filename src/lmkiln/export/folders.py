"""Folders for transformers and for mlx-lm. Neither library is needed to write them."""

from pathlib import Path
from typing import Any

from torch import Tensor

from lmkiln.console import count
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.export.tokenizer import end_of_text_name, tokenizer_json
from lmkiln.export.tying import tied
from lmkiln.files import to_json, write_text
from lmkiln.model.store import save_weights
from lmkiln.model.transformer import Transformer
from lmkiln.pretrained.hf_config import config_of
from lmkiln.pretrained.hf_weights import hf_weights, renamed

# mlx-lm reads the other families under transformers' names. For NanoChat it has its own.
MLX_NAMES = {
    "embedding": "transformer.wte",
    "head": "lm_head",
    "blocks": "transformer.h",
    "qkv": "attn.c_q attn.c_k attn.c_v",
    "out": "attn.c_proj",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
MLX_NORM_EPS = 1e-5

CARD = """---
library_name: {library}
pipeline_tag: text-generation
tags: [lmkiln]
---

# A `{shape.arch}` language model of {parameters} parameters

{history}
It is a base model: it continues text, follows no instructions, and repeats the faults of its data.

- {shape.layers} layers of width {shape.width}
- {shape.heads} attention heads, with {shape.kv_heads} for keys and values
- a context of {shape.context:,} tokens, and a vocabulary of {shape.vocab_size:,}

Each training document began with `{end}`. The tokenizer's hash is `{hash}`.
"""


def write_hf(model: Transformer, tokenizer: Tokenizer, history: str, folder: Path) -> None:
    config = config_of(model.shape, tokenizer.end_of_text)
    _write_settings(model, config, tokenizer, history, "transformers", folder)
    save_weights(hf_weights(model), folder / "model.safetensors")


def write_mlx(model: Transformer, tokenizer: Tokenizer, history: str, folder: Path) -> None:
    config = config_of(model.shape, tokenizer.end_of_text)
    if model.shape.arch == "modern":
        weights = _nanochat_weights(model)
    elif model.head is None:
        weights = hf_weights(model)
    else:
        config, weights = tied(config, hf_weights(model))
    _write_settings(model, config, tokenizer, history, "mlx", folder)
    save_weights(weights, folder / "model.safetensors")


def _nanochat_weights(model: Transformer) -> dict[str, Tensor]:
    """Return them for mlx-lm. Its norms' epsilon is fixed, so they are scaled to suit."""
    scale = (MLX_NORM_EPS / model.architecture.norm_eps) ** 0.5
    weights: dict[str, Tensor] = {
        name: weight * scale if name.split(".")[-2] in ("wte", "c_q", "c_k") else weight
        for name, weight in renamed(model, MLX_NAMES).items()
    }
    weights.setdefault("lm_head.weight", model.head_weight[: model.shape.vocab_size].detach())
    return weights


def _write_settings(
    model: Transformer,
    config: dict[str, Any],
    tokenizer: Tokenizer,
    history: str,
    library: str,
    folder: Path,
) -> None:
    shape, end = model.shape, end_of_text_name(tokenizer)
    files = {
        "config.json": config,
        "generation_config.json": dict.fromkeys(
            ("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.end_of_text
        ),
        # Training added no token to a text, so no post-processor may.
        "tokenizer.json": tokenizer_json(tokenizer) | {"post_processor": None},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": end,
            "eos_token": end,
            "model_max_length": shape.context,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        },
    }
    for name, content in files.items():
        write_text(folder / name, to_json(content))
    facts = {"parameters": count(shape.parameters), "end": end, "hash": tokenizer.hash[:12]}
    write_text(
        folder / "README.md", CARD.format(library=library, shape=shape, history=history, **facts)
    )
