"""A model's adapters, as the folder that PEFT loads."""

import json
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from lmkiln.data.tokenizer import INFO_FILE
from lmkiln.data.tokenizer.tokenizers import Tokenizer, load_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.files import to_json, write_text
from lmkiln.interop import peft
from lmkiln.interop.export.folders import write_hf, write_settings
from lmkiln.interop.hf_weights import NAMES, hf_weights, pieces_of
from lmkiln.model.adapters import adapters_in, is_table, stacked
from lmkiln.model.bases import WEIGHTS, WITHIN, with_bases
from lmkiln.model.layers import LORA_SCALE
from lmkiln.model.pretrained import PretrainedModel
from lmkiln.model.protocol import Model
from lmkiln.model.store import load_model, load_weights, save_weights
from lmkiln.model.transformer import Transformer


def write_peft(
    model: Model, tokenizer: Tokenizer, history: str, folder: Path, source: Path
) -> None:
    """Write the adapters of the model in `source`. Those of several stages become one."""
    base, *later = with_bases(source) if (source / INFO_FILE).exists() else [source]
    changes = stacked(load_weights(each / WEIGHTS) for each in later)
    if not (adapters := adapters_in(changes)):
        raise LmkilnError(
            "export.formats has peft, which is for a model that lmkiln trained with a lora_rank."
        )
    shape, weights = model.shape, dict[str, Tensor]()
    for name, (inner, outer) in adapters.items():
        pieces = (
            {name: outer} if shape.pretrained else pieces_of(shape, NAMES[shape.arch], name, outer)
        )
        for piece, rows in pieces.items():
            module = piece.removesuffix(".weight")
            weights |= {f"{module}.lora_A.weight": inner, f"{module}.lora_B.weight": rows}
    # In transformers' own models, a module outside the layers may end in the same name.
    targets = sorted(
        {x.rsplit(".", 2)[0] if shape.pretrained else x.split(".")[-3] for x in weights}
    )
    if any(is_table(shape, name) for name in changes):  # they were trained for new tokens
        weights |= _tables(model)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": _base_name(base, history, folder),
        "r": (rank := len(next(iter(adapters.values()))[0])),
        "lora_alpha": int(LORA_SCALE * rank),
        "target_modules": targets,
        "fan_in_fan_out": shape.family == "gpt2",
        "inference_mode": True,
    }
    write_settings(model, {}, tokenizer, history, "peft", folder)
    (folder / "config.json").unlink()  # or transformers would take it for a whole model
    write_text(folder / peft.CONFIG, to_json(config))
    inside = "transformer." * (shape.arch == "gpt2")
    named = {peft.PREFIX + inside * ("lm_head" not in x) + x: w for x, w in weights.items()}
    save_weights(named, folder / peft.WEIGHTS)


def _tables(model: Model) -> dict[str, Tensor]:
    """Return the embedding and the head, each under its own name even if they are tied."""
    if isinstance(model, PretrainedModel):
        ends = model.network.get_input_embeddings(), model.network.get_output_embeddings()
        every = model.network.named_parameters(remove_duplicate=False)
        return {
            name: x.detach() for name, x in every if any(x in {*end.parameters()} for end in ends)
        }
    theirs = hf_weights(cast(Transformer, model))
    tables = {x: w for x, w in theirs.items() if peft.TABLE.search(x) or "wpe" in x}
    return {"lm_head.weight": next(iter(tables.values()))} | tables


def _base_name(base: Path, history: str, folder: Path) -> str:
    """Name a base that is on the hub. Any other is written beside the adapters."""
    origin = base / "origin.json"
    said = json.loads(origin.read_bytes()) if origin.exists() else {"init": ""}
    if said["init"].startswith("hf:") and not said.get("was_adapter"):
        return str(said["init"].removeprefix("hf:"))
    tokenizer = load_tokenizer(base)
    model = load_model(base, tokenizer.hash, torch.device("cpu"))
    write_hf(model, tokenizer, history, folder / WITHIN)
    return WITHIN
