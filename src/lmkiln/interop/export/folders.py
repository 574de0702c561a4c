"""Folders for transformers and for mlx-lm."""

import re
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkiln.console import count
from lmkiln.data.tokenizer.folder import DECODING
from lmkiln.data.tokenizer.template import ChatTemplate, token_names
from lmkiln.data.tokenizer.tokenizers import ROLES, Tokenizer
from lmkiln.files import read_json, to_json, write_text
from lmkiln.interop.export.config import Quantization
from lmkiln.interop.export.remote_code import write_code
from lmkiln.interop.export.tokenizer import end_of_text_name, tokenizer_json
from lmkiln.interop.export.tying import tied
from lmkiln.interop.hf_config import FAMILIES, KEYS, config_of
from lmkiln.interop.hf_weights import hf_weights, renamed
from lmkiln.model.pretrained import PretrainedModel
from lmkiln.model.protocol import Model
from lmkiln.model.shape import Shape
from lmkiln.model.store import save_weights
from lmkiln.model.transformer import Transformer
from lmkiln.pretrained import using_transformers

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

BASE_MODEL = "It is a base model: it continues text, follows no instructions"
CHAT_MODEL = "It is a chat model, with a template of its own. It makes things up"
HAS_CODE = "Its code is in `network.py`, so transformers loads it with `trust_remote_code=True`.\n"
CARD = """---
library_name: {library}
pipeline_tag: text-generation
tags: [lmkiln]
---

# A `{family}` language model of {parameters} parameters

{history}
{kind}, and repeats the faults of its data.

- {shape.layers} layers of width {shape.width}
- {shape.heads} attention heads, with {shape.kv_heads} for keys and values
- a context of {shape.context:,} tokens, and a vocabulary of {shape.vocab_size:,}

Each training document began with `{end}`. The tokenizer's hash is `{hash}`.
{code}"""


def write_hf(
    model: Model,
    tokenizer: Tokenizer,
    history: str,
    folder: Path,
    quantization: Quantization = "none",
) -> None:
    if isinstance(model, Transformer) and model.shape.arch in FAMILIES:
        config, weights = config_of(model.shape, tokenizer.end_of_text), hf_weights(model)
    elif isinstance(model, PretrainedModel):
        config, weights = _save_pretrained(model, quantization, folder), {}
    else:
        config, weights = write_code(model, folder)
    if quantization == "f16":
        halved = {name: x.half() for name, x in weights.items() if x.is_floating_point()}
        config["dtype"], weights = "float16", weights | halved
    write_settings(model, config, tokenizer, history, "transformers", folder)
    if weights:
        save_weights(weights, folder / "model.safetensors")


def _save_pretrained(model: PretrainedModel, quantization: Quantization, folder: Path) -> Any:
    """Have transformers write the weights, which it may rename. Returns the config."""
    dtype = torch.float16 if quantization == "f16" else torch.float32
    weights = {
        k: x.to(dtype) if x.is_floating_point() else x for k, x in model.their_weights().items()
    }
    with using_transformers("transformers cannot save the model") as library:
        model.network.generation_config = library.GenerationConfig()  # ours takes its place
        model.network.save_pretrained(folder, state_dict=weights)
    for file in folder.glob("*.safetensors"):  # safetensors leaves it readable by its owner alone
        shutil.copymode(folder / "config.json", file)
    return {key: x for key, x in read_json(folder / "config.json").items() if key != "auto_map"}


def write_mlx(model: Transformer, tokenizer: Tokenizer, history: str, folder: Path) -> None:
    config = config_of(model.shape, tokenizer.end_of_text)
    if model.shape.arch == "modern":
        weights = _nanochat_weights(model)
    elif model.head is None:
        weights = hf_weights(model)
    else:
        config, weights = tied(config, hf_weights(model))
    write_settings(model, config, tokenizer, history, "mlx", folder)
    save_weights(weights, folder / "model.safetensors")


def _nanochat_weights(model: Transformer) -> dict[str, Tensor]:
    """Return the weights for mlx-lm's NanoChat, scaled to suit its norms' fixed epsilon."""
    scale = (MLX_NORM_EPS / model.architecture.norm_eps) ** 0.5
    weights: dict[str, Tensor] = {
        name: weight * scale if name.split(".")[-2] in ("wte", "c_q", "c_k") else weight
        for name, weight in renamed(model, MLX_NAMES).items()
    }
    weights.setdefault("lm_head.weight", model.head_weight[: model.shape.vocab_size].detach())
    return weights


def write_settings(
    model: Model,
    config: dict[str, Any],
    tokenizer: Tokenizer,
    history: str,
    library: str,
    folder: Path,
) -> None:
    shape, special, names = model.shape, tokenizer.special, token_names(tokenizer)
    ids = {f"{role}_id": tokenizer.special_ids[names[role]] for role in ROLES[:3]}
    stops = list(dict.fromkeys((ids["eos_token_id"], *sorted(_stop_ids(tokenizer)))))
    takes_list = not shape.pretrained or isinstance(config.get("eos_token_id"), list)
    config |= {key: ids[key] for key in ("bos_token_id", "eos_token_id")}
    config |= {"pad_token_id": ids["pad_token_id"]} if "pad_token" in special.names else {}
    context, has_code = shape.context, _has_code(shape)
    if not has_code:
        context = shape.full_context(special.max_length)
    if shape.arch in KEYS:
        config[KEYS[shape.arch]["context"]] = context
    others = [name for name in tokenizer.special_ids if name not in names.values()]
    if takes_list and set(stops[1:]) - {tokenizer.end_of_text}:  # the first alone would lose these
        config["eos_token_id"] = stops
    generation = {"eos_token_id": stops if stops[1:] else stops[0], "max_length": context}
    generation |= {key: x for key, x in special.unapplied.items() if key in DECODING}
    generation |= {"use_cache": False} if has_code else {}
    processor = {"post_processor": _post_processor(tokenizer)}
    files = {
        "config.json": config,
        "generation_config.json": ids | generation,
        "tokenizer.json": tokenizer_json(tokenizer) | processor,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **names,
            **({"additional_special_tokens": others} if others else {}),
            **({"chat_template": special.chat_template} if special.chat_template else {}),
            "model_max_length": context,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        },
    }
    for name, content in files.items():
        write_text(folder / name, to_json(content))
    write_text(folder / "README.md", short_card(model, tokenizer, history, library))


def short_card(model: Model, tokenizer: Tokenizer, history: str, library: str) -> str:
    return CARD.format(
        library=library,
        shape=model.shape,
        family=model.shape.family,
        history=re.sub(r"([\\`*_<>\[\]])", r"\\\1", " ".join(history.split())),
        kind=CHAT_MODEL if tokenizer.special.chat_template else BASE_MODEL,
        parameters=count(model.shape.parameters),
        end=end_of_text_name(tokenizer),
        hash=tokenizer.hash[:12],
        code=HAS_CODE * _has_code(model.shape),
    )


def _has_code(shape: Shape) -> bool:
    return not shape.pretrained and shape.arch not in FAMILIES


def _stop_ids(tokenizer: Tokenizer) -> set[int]:
    if tokenizer.special.chat_template:
        return ChatTemplate(tokenizer).stop_ids
    return {tokenizer.end_of_text, *tokenizer.special.stops}


def _post_processor(tokenizer: Tokenizer) -> dict[str, Any] | None:
    """Return the step that adds the beginning token. It adds nothing that training did not."""
    if not tokenizer.begin:
        return None
    name = token_names(tokenizer)["bos_token"]
    begin = {"SpecialToken": {"id": name, "type_id": 0}}
    first, second = ({"Sequence": {"id": part, "type_id": 0}} for part in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [begin, first],
        "pair": [begin, first, begin, second],
        "special_tokens": {name: {"id": name, "ids": tokenizer.begin, "tokens": [name]}},
    }
