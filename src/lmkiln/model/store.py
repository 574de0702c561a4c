"""A model on disk: config.json, model.safetensors, and code/ if it is a user's own.

There is no pickle, and no vocabulary padding.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, write_versioned
from lmkiln.model.build import Model, build_model
from lmkiln.model.custom import CustomModel
from lmkiln.model.layers import Linear
from lmkiln.model.shape import VERSION, Shape, read_shape
from lmkiln.plugins.plugin import Plugin
from lmkiln.plugins.trust import require_trust

CODE = "code"
FIRST_ARCHS = ("modern", "gpt2", "llama", "speedrun")  # that version 1 of the format had
WHILE_TRAINING = {"lora_rank", "dropout", "packed", "tuned_tables"}  # fields of a shape
PLUGIN_FILE = re.compile(r"(\w[\w-]*/)*\w[\w-]*\.py")  # it cannot point out of its folder


def stored_weights(model: Model) -> dict[str, Tensor]:
    """Return views of the model's tensors, cut to the real vocabulary, without any adapters."""
    if isinstance(model, CustomModel):
        return dict(model.module.state_dict())
    tables = ("embedding", "head", "value_embeddings")
    return {
        name: weight[: model.shape.vocab_size] if name.split(".")[0] in tables else weight
        for name, weight in model.state_dict().items()
        if "lora" not in name
    }


def save_weights(
    weights: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    copies, storages = {}, set()
    for name, weight in weights.items():  # safetensors refuses two that share their memory
        values = weight.cpu().contiguous()
        storage = values.untyped_storage().data_ptr()
        copies[name] = values.clone() if storage in storages else values
        storages.add(storage)
    path.touch()
    mode = path.stat().st_mode
    save_file(copies, path, metadata or {"format": "pt"})
    path.chmod(mode)  # safetensors leaves it readable by its owner alone


def load_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise LmkilnError(f"Cannot read {path}: {error}") from None


def fill(wanted: Mapping[str, Tensor], found: Mapping[str, Tensor], origin: Path) -> None:
    """Copy every weight or none: a missing, extra or misshapen tensor is an error."""
    _require_match(wanted, found, origin)
    for name, weight in wanted.items():
        weight.copy_(found[name])


def _require_match(wanted: Mapping[str, Tensor], found: Mapping[str, Tensor], origin: Path) -> None:
    mismatched = sorted(
        name
        for name in wanted.keys() | found.keys()
        if name not in wanted or name not in found or wanted[name].shape != found[name].shape
    )
    if mismatched:
        raise LmkilnError(f"{origin} does not match config.json in: {', '.join(mismatched[:9])}.")


@torch.no_grad()
def save_model(
    model: Model, tokenizer_hash: str, folder: Path, trained_tokens: int | None = None
) -> None:
    """Save a model, with any adapters merged into their matrices.

    `trained_tokens` is for a model that has seen another number than its recipe's `train.tokens`.
    """
    weights = stored_weights(model)
    for name, module in model.named_modules():
        if isinstance(module, Linear) and module.rank:
            weights[f"{name}.weight"] = module.merged_weight()
    save_config(model.shape, tokenizer_hash, folder, trained_tokens)
    save_weights(weights, folder / "model.safetensors")


def save_config(
    shape: Shape, tokenizer_hash: str, folder: Path, trained_tokens: int | None = None
) -> None:
    """Write config.json, and the code of a user's own model."""
    kept = shape.model_dump(exclude=WHILE_TRAINING, exclude_none=True)
    config: dict[str, object] = {"shape": kept, "tokenizer": tokenizer_hash}
    if trained_tokens is not None:
        config["trained_tokens"] = trained_tokens
    if plugin := shape.plugin:
        plugin.write(folder / CODE)
        config["code"] = {"files": list(plugin.files), "custom": plugin.custom}
    write_versioned(folder / "config.json", _oldest_version(kept), config)


def _oldest_version(shape: Mapping[str, object]) -> int:
    if shape["arch"] in ("qwen2", "qwen3") or shape.keys() & {"rotary_scaling", "bigram_tokens"}:
        return 3
    return 1 if shape["arch"] in FIRST_ARCHS and "head_dim" not in shape else 2


def load_model(
    folder: Path, tokenizer_hash: str, device: torch.device, trust_code: bool = False
) -> Model:
    """Load a model. Code in it runs only if it is the workspace's own, or with `trust_code`."""
    load_into(model := build_model(read_own_shape(folder, trust_code)), folder, tokenizer_hash)
    return model.to(device)


def read_own_shape(folder: Path, trust_code: bool) -> Shape:
    """Read a model's shape, with its code if it has any."""
    if not (shape := read_shape(folder)).is_custom:
        return shape
    plugin = _stored_plugin(folder, shape.arch)
    if not trust_code:
        require_trust(plugin, folder)
    return shape.model_copy(update={"plugin": plugin})


def _stored_plugin(folder: Path, entry: str) -> Plugin:
    code = read_versioned(folder / "config.json", VERSION)["code"]
    for name in code["files"]:
        if not PLUGIN_FILE.fullmatch(name) or not (folder / CODE / name).is_file():
            raise LmkilnError(f"The model in {folder} is damaged: {CODE}/ lacks {name}.")
    files = {name: (folder / CODE / name).read_bytes() for name in code["files"]}
    if entry.partition(":")[0] not in files:  # or a module from elsewhere would be imported
        raise LmkilnError(f"The model in {folder} is damaged: {CODE}/ lacks the file of {entry}.")
    return Plugin(entry=entry, files=files, custom=code["custom"])


def load_into(model: Model, folder: Path, tokenizer_hash: str) -> None:
    """Load stored weights into a model, which may have adapters and a shorter context."""
    fill(stored_weights(model), weights_for(model, folder, tokenizer_hash), folder)


def weights_for(model: Model, folder: Path, tokenizer_hash: str) -> dict[str, Tensor]:
    """Map the stored weights into memory, and check that they fit the model."""
    if (own := read_versioned(folder / "config.json", VERSION)["tokenizer"]) != tokenizer_hash:
        raise LmkilnError(
            f"The model in {folder} was trained with another tokenizer "
            f"({own[:12]}, not {tokenizer_hash[:12]})."
        )
    found = load_weights(path := folder / "model.safetensors")
    if "positions" in found and not model.shape.is_custom:
        found["positions"] = found["positions"][: model.shape.context]
    _require_match(stored_weights(model), found, path)
    return found
