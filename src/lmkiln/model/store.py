"""A model on disk: config.json and model.safetensors. No pickle, and no vocabulary padding."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, write_versioned
from lmkiln.model.block import LORA_SCALE, Linear
from lmkiln.model.config import VERSION, read_shape
from lmkiln.model.transformer import Transformer


def stored_weights(model: Transformer) -> dict[str, Tensor]:
    """Views of the model's own tensors, cut to the real vocabulary, without any adapters."""
    tables = ("embedding", "head", "value_embeddings")
    return {
        name: weight[: model.shape.vocab_size] if name.split(".")[0] in tables else weight
        for name, weight in model.state_dict().items()
        if "lora" not in name
    }


def save_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    layout = torch.contiguous_format
    copies = {name: w.to("cpu", copy=True, memory_format=layout) for name, w in weights.items()}
    path.touch()
    mode = path.stat().st_mode
    save_file(copies, path, {"format": "pt"})
    path.chmod(mode)  # safetensors leaves it readable by its owner alone


def load_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise LmkilnError(f"Cannot read {path}: {error}") from None


def fill(wanted: Mapping[str, Tensor], found: Mapping[str, Tensor], origin: Path) -> None:
    """Copy every weight or none: a missing, extra or misshapen tensor is an error."""
    mismatched = sorted(
        name
        for name in wanted.keys() | found.keys()
        if name not in wanted or name not in found or wanted[name].shape != found[name].shape
    )
    if mismatched:
        raise LmkilnError(f"{origin} does not match config.json in: {', '.join(mismatched[:9])}.")
    for name, weight in wanted.items():
        weight.copy_(found[name])


@torch.no_grad()
def save_model(model: Transformer, tokenizer_hash: str, folder: Path) -> None:
    """Adapters are merged into their matrices, so that no reader need know of them."""
    weights = stored_weights(model)
    for name, module in model.named_modules():
        if isinstance(module, Linear) and module.rank:
            change = LORA_SCALE * module.lora_out @ module.lora_in
            weights[f"{name}.weight"] = module.weight + change
    shape = model.shape.model_dump(exclude={"lora_rank"}, exclude_none=True)
    write_versioned(folder / "config.json", VERSION, {"shape": shape, "tokenizer": tokenizer_hash})
    save_weights(weights, folder / "model.safetensors")


def load_model(folder: Path, tokenizer_hash: str, device: torch.device) -> Transformer:
    model = Transformer(read_shape(folder))
    load_into(model, folder, tokenizer_hash)
    return model.to(device)


def load_into(model: Transformer, folder: Path, tokenizer_hash: str) -> None:
    """The model may have adapters, and a shorter context than the stored one."""
    if (own := read_versioned(folder / "config.json", VERSION)["tokenizer"]) != tokenizer_hash:
        raise LmkilnError(
            f"The model in {folder} was trained with another tokenizer "
            f"({own[:12]}, not {tokenizer_hash[:12]})."
        )
    found = load_weights(path := folder / "model.safetensors")
    if "positions" in found:
        found["positions"] = found["positions"][: model.shape.context]
    fill(stored_weights(model), found, path)
