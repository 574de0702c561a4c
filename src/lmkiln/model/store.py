"""Build, save and load a model.

Its folder has config.json, model.safetensors, and code/ if it is a user's own. There is no pickle,
and no vocabulary padding.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, write_versioned
from lmkiln.model.custom import CustomModel
from lmkiln.model.layers import Linear
from lmkiln.model.protocol import Model
from lmkiln.model.shape import VERSION, Shape, read_shape
from lmkiln.model.transformer import Transformer
from lmkiln.plugins.plugin import Plugin
from lmkiln.plugins.trust import require_trust

CODE = "code"
WHILE_TRAINING = {"lora_rank", "dropout", "packed", "tuned_tables"}  # fields of a shape
PLUGIN_FILE = re.compile(r"(\w[\w-]*/)*\w[\w-]*\.py")  # it cannot point out of its folder


def build_model(shape: Shape, seed: int | None = None) -> Model:
    """Build a model on the CPU. Without a seed, its weights are only fit to be overwritten."""
    if shape.is_custom:
        return CustomModel(shape, seed or 0)
    model = Transformer(shape)
    if seed is not None:
        model.initialise(seed)
    return model


def starting_model(
    shape: Shape, seed: int, base: Path | None = None, tokenizer_hash: str = ""
) -> tuple[Model, Iterable[tuple[str, Tensor]]]:
    """Return a run's model, and the weights to copy into it once it is on its devices.

    The built-in model is unallocated, and its weights come one at a time, so that a rank with a
    part of it never holds it whole. A user's own model is complete, as its code makes it.
    """
    if not shape.is_custom:
        weights = _starting_weights(shape, seed, base, tokenizer_hash)
        return Transformer(shape, allocated=False), weights
    model = CustomModel(shape, seed)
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
    for name, values in _weights_for(model, base, tokenizer_hash).items() if base else ():
        padding = len(model.get_parameter(name)) - len(values)  # of the vocabulary
        yield name, F.pad(values, (0, 0, 0, padding)) if padding else values


@torch.no_grad()
def model_from_state(shape: Shape, state: dict[str, Tensor]) -> Model:
    """Return a model that has a whole `state_dict`, with any adapters merged into it in place."""
    model = CustomModel(shape) if shape.is_custom else Transformer(shape, allocated=False)
    model.load_state_dict(state, assign=not shape.is_custom)
    for module in model.modules():
        if isinstance(module, Linear) and module.rank:
            module.weight.copy_(module.merged_weight())
            module.rank = 0
    return model


@torch.no_grad()
def with_tokens(model: Model, vocab_size: int, new: list[int], like: int) -> Model:
    """Return the model for a vocabulary whose `new` tokens start as copies of the token `like`."""
    old = model.shape
    if not isinstance(model, Transformer):
        if vocab_size > old.vocab_size:
            raise LmkilnError(
                f"{old.arch} has no rows for ChatML's tokens, and lmkiln cannot add any to a model "
                "of your own. Train its tokenizer, with tokenizer.chat_tokens=true."
            )
        return model
    if vocab_size > old.vocab_size:
        sized = (old.bigram_tokens or old.vocab_size) if old.bigram_rows else None
        sizes = {"vocab_size": vocab_size, "bigram_tokens": sized}
        weights, model = stored_weights(model), Transformer(old.model_copy(update=sizes))
        for name, weight in stored_weights(model).items():
            weight[: len(weights[name])] = weights[name]
    for table in (model.embedding, model.head_weight, *model.value_embeddings):
        table[new] = table[like].clone()
    return model


def stored_weights(model: Model) -> dict[str, Tensor]:
    """Return views of the model's tensors, cut to the real vocabulary, without any adapters."""
    if model.shape.is_custom:
        return dict(model.network.state_dict())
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


@torch.no_grad()
def save_model(
    model: Model, tokenizer_hash: str, folder: Path, trained_tokens: int | None = None
) -> None:
    """Save a model, with any adapters merged into their matrices.

    Give `trained_tokens` if the model has seen more or fewer than its recipe's `train.tokens`.
    """
    weights = stored_weights(model)
    for name, module in model.network.named_modules():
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
    write_versioned(folder / "config.json", VERSION, config)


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
    fill(stored_weights(model), _weights_for(model, folder, tokenizer_hash), folder)


def _weights_for(model: Model, folder: Path, tokenizer_hash: str) -> dict[str, Tensor]:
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
