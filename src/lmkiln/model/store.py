"""A model on disk: config.json and model.safetensors. No pickle, and no vocabulary padding."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, write_versioned
from lmkiln.model.config import Shape
from lmkiln.model.transformer import Transformer

VERSION = 1


def _stored_weights(model: Transformer) -> dict[str, Tensor]:
    """Views of the model's own tensors, cut to the real vocabulary."""
    return {
        name: weight[: model.shape.vocab_size] if name in ("embedding", "head") else weight
        for name, weight in model.state_dict().items()
    }


def save_model(model: Transformer, tokenizer_hash: str, folder: Path) -> None:
    config, weights = folder / "config.json", folder / "model.safetensors"
    write_versioned(
        config, VERSION, {"shape": model.shape.model_dump(), "tokenizer": tokenizer_hash}
    )
    save_file({name: w.cpu().clone() for name, w in _stored_weights(model).items()}, weights)
    weights.chmod(config.stat().st_mode)  # safetensors leaves it readable by its owner alone


def load_model(folder: Path, tokenizer_hash: str, device: torch.device) -> Transformer:
    """Load every weight or none: a missing, extra or misshapen tensor is an error."""
    config = read_versioned(folder / "config.json", VERSION)
    if config["tokenizer"] != tokenizer_hash:
        raise LmkilnError(
            f"The model in {folder} was trained with another tokenizer "
            f"({config['tokenizer'][:12]}, not {tokenizer_hash[:12]})."
        )
    model, path = Transformer(Shape(**config["shape"])), folder / "model.safetensors"
    try:
        found = load_file(path)
    except (OSError, SafetensorError) as error:
        raise LmkilnError(f"Cannot read {path}: {error}") from None
    wanted = _stored_weights(model)
    mismatched = sorted(
        name
        for name in wanted.keys() | found.keys()
        if name not in wanted or name not in found or wanted[name].shape != found[name].shape
    )
    if mismatched:
        raise LmkilnError(f"{path} does not match config.json in: {', '.join(mismatched)}.")
    for name, weight in wanted.items():
        weight.copy_(found[name])
    return model.to(device)
