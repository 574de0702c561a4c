"""Build, save and load a model.

Its folder has config.json, model.safetensors, and code/ if it is a user's own. There is no pickle,
and no vocabulary padding. `bases` describes a model that stores only its adapters.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from lmkiln.distributed.tensors import allocate
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, write_versioned
from lmkiln.model.adapters import Weights, is_table, merged, stacked
from lmkiln.model.bases import WEIGHTS, reference_to, with_bases
from lmkiln.model.custom import CustomModel
from lmkiln.model.pretrained import PREFIX, PretrainedModel
from lmkiln.model.protocol import Model
from lmkiln.model.shape import VERSION, Shape, read_shape
from lmkiln.model.transformer import Transformer
from lmkiln.plugins.plugin import Plugin
from lmkiln.plugins.trust import require_trust

CODE = "code"
WHILE_TRAINING = {"lora_rank", "dropout", "packed", "ragged", "paired", "tuned_tables"}
PLUGIN_FILE = re.compile(r"(\w[\w-]*/)*\w[\w-]*\.py")  # it cannot point out of its folder


def build_model(shape: Shape, seed: int | None = None) -> Model:
    """Build a model on the CPU. Without a seed, its weights are only fit to be overwritten."""
    if shape.is_custom:
        return CustomModel(shape, seed or 0)
    model = PretrainedModel(shape, seed or 0) if shape.pretrained else Transformer(shape)
    if seed is not None:
        model.initialise(seed)
    return model


def starting_model(
    shape: Shape, seed: int, base: Path | None = None, tokenizer_hash: str = ""
) -> tuple[Model, Iterable[tuple[str, Tensor]]]:
    """Return a run's model, and the weights to copy into it once it is on its devices.

    The built-in model is unallocated, and its weights come one at a time, so that a rank with a
    part of it never holds it whole. Any other model is complete, as its code makes it.
    """
    if shape.is_built_in:
        weights = _starting_weights(shape, seed, base, tokenizer_hash)
        return Transformer(shape, allocated=False), weights
    model = PretrainedModel(shape, seed) if shape.pretrained and base else build_model(shape, seed)
    if base:
        load_into(model, base, tokenizer_hash)
    return model, ()


def _starting_weights(
    shape: Shape, seed: int, base: Path | None, tokenizer_hash: str
) -> Iterator[tuple[str, Tensor]]:
    """Yield the random weights, and then the base's, which replace any of the same name."""
    model = Transformer(shape, allocated=False)
    if shape.lora_rank or not base:
        yield from model.starting_weights(seed)
    for name, values in stored_values(model, base, tokenizer_hash) if base else ():
        padding = len(model.get_parameter(name)) - len(values)  # of the vocabulary
        yield name, F.pad(values, (0, 0, 0, padding)) if padding else values


def model_from_state(shape: Shape, state: dict[str, Tensor]) -> Model:
    """Return a model that has a whole `state_dict`."""
    model = Transformer(shape, allocated=False) if shape.is_built_in else build_model(shape)
    cast(nn.Module, model).load_state_dict(state, assign=shape.is_built_in)
    return model


def stored_weights(model: Model) -> Weights:
    """Return views of the model's tensors, cut to the real vocabulary, without any adapters."""
    if model.shape.is_custom:
        return dict(model.network.state_dict())
    own = distinct_tensors(model.network).items()
    return _unpadded(model.shape, {name: x for name, x in own if ".lora_" not in name})


def distinct_tensors(module: nn.Module) -> Weights:
    """Return a module's `state_dict`, in which a tied weight has only its first name."""
    every = dict(module.named_parameters(remove_duplicate=False))
    repeated = every.keys() - dict(module.named_parameters()).keys()
    return {name: x for name, x in module.state_dict().items() if name not in repeated}


def _unpadded(shape: Shape, weights: Mapping[str, Tensor]) -> Weights:
    return {
        name: x[: shape.vocab_size] if is_table(shape, name) else x for name, x in weights.items()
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


@torch.no_grad()
def save_model(
    model: Model, tokenizer_hash: str, folder: Path, trained_tokens: int | None = None
) -> None:
    """Save a whole model.

    Give `trained_tokens` if the model has seen more or fewer than its recipe's `train.tokens`.
    """
    assert not model.shape.lora_rank, "adapters are saved by save_changes"
    save_config(model.shape, tokenizer_hash, folder, trained_tokens)
    save_weights(stored_weights(model), folder / WEIGHTS)


def save_changes(
    shape: Shape,
    changes: Mapping[str, Tensor],
    base: Path,
    tokenizer_hash: str,
    folder: Path,
    trained_tokens: int | None = None,
) -> None:
    """Save a model as its base, with some adapters and some tables that replace the base's."""
    save_config(shape, tokenizer_hash, folder, trained_tokens, base)
    named = {name.removeprefix(PREFIX): x for name, x in changes.items()}
    save_weights(_unpadded(shape, named), folder / WEIGHTS)


def save_config(
    shape: Shape,
    tokenizer_hash: str,
    folder: Path,
    trained_tokens: int | None = None,
    base: Path | None = None,
) -> None:
    """Write config.json, and the code of a user's own model."""
    kept = shape.model_dump(exclude=WHILE_TRAINING, exclude_none=True)
    config: dict[str, object] = {"shape": kept, "tokenizer": tokenizer_hash}
    if trained_tokens is not None:
        config["trained_tokens"] = trained_tokens
    if base:
        config["base"] = reference_to(base, folder)
    if plugin := shape.plugin:
        plugin.write(folder / CODE)
        config["code"] = {"files": list(plugin.files), "custom": plugin.custom}
    write_versioned(folder / "config.json", VERSION, config)


def load_model(
    folder: Path, tokenizer_hash: str, device: torch.device, trust_code: bool = False
) -> Model:
    """Load a model. Code in it runs only if it is the workspace's own, or with `trust_code`."""
    load_into(model := build_model(read_own_shape(folder, trust_code)), folder, tokenizer_hash)
    return model.to(device)


def frozen_model(
    folder: Path, dtype: torch.dtype, device: torch.device, packed: bool | None = None
) -> Transformer | PretrainedModel:
    """Load a model that is only to be run, and never hold its matrices in more precision."""
    shape = read_shape(folder).model_copy(update={"packed": packed})
    model = PretrainedModel(shape) if shape.pretrained else Transformer(shape, allocated=False)
    model.requires_grad_(False).hold_frozen_in(dtype)
    allocate(model, device)
    own = read_versioned(folder / "config.json", VERSION)["tokenizer"]
    load_into(model.to(device), folder, own)
    return model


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
    wanted = stored_weights(model)
    for name, values in stored_values(model, folder, tokenizer_hash):
        wanted[name].copy_(values)


def mapped_weights(folder: Path) -> Weights:
    """Map a model's weights into memory, with its bases'. Its adapters are not yet merged."""
    return stacked(load_weights(each / WEIGHTS) for each in with_bases(folder))


def stored_values(model: Model, folder: Path, tokenizer_hash: str) -> Iterator[tuple[str, Tensor]]:
    """Check that the stored weights fit the model, and then yield them one at a time."""
    if (own := read_versioned(folder / "config.json", VERSION)["tokenizer"]) != tokenizer_hash:
        raise LmkilnError(
            f"The model in {folder} was trained with another tokenizer "
            f"({own[:12]}, not {tokenizer_hash[:12]})."
        )
    if model.shape.is_custom:
        _require_match(stored_weights(model), found := mapped_weights(folder), folder / WEIGHTS)
        return iter(found.items())
    if "positions" in (found := mapped_weights(folder)):
        found["positions"] = found["positions"][: model.shape.context]
    whole = {name: x for name, x in found.items() if ".lora_" not in name}
    _require_match(stored_weights(model), whole, folder / WEIGHTS)
    return ((name, merged(found, name)) for name in whole)


def fill(wanted: Mapping[str, Tensor], found: Weights, origin: Path) -> None:
    """Move every weight or none: a missing, extra or misshapen tensor is an error."""
    _require_match(wanted, found, origin)
    for name, weight in wanted.items():
        weight.copy_(found.pop(name))


def _require_match(wanted: Mapping[str, Tensor], found: Mapping[str, Tensor], origin: Path) -> None:
    mismatched = sorted(
        name
        for name in wanted.keys() | found.keys()
        if name not in wanted or name not in found or wanted[name].shape != found[name].shape
    )
    if mismatched:
        raise LmkilnError(f"{origin} does not match config.json in: {', '.join(mismatched[:9])}.")
