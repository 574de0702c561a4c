"""A folder of PEFT's: LoRA adapters, with the name of the model that they adapt."""

import re
from pathlib import Path
from typing import Any

from lmkiln.errors import LmkilnError
from lmkiln.files import read_json
from lmkiln.model.shape import Shape

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
TABLE = re.compile(r"\b(embed_tokens|embed_in|embed_out|embeddings|word_embeddings|wte|lm_head)\b")
# Kinds of LoRA that compute something else, and starts that also change the base's weights.
VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "arrow_config"),
    *("alora_invocation_tokens", "target_parameters", "trainable_token_indices"),
)
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def _config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    refused = [key for key in VARIANTS if config.get(key)]
    refused += ["peft_type"] * (config.get("peft_type") != "LORA")
    refused += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in PLAIN_STARTS)
    if refused:
        raise LmkilnError(
            f"{folder / CONFIG} has {refused[0]}: {config.get(refused[0])}, and lmkiln loads only "
            "plain LoRA. Merge it with PEFT's merge_and_unload, and name the result."
        )
    return config


def base_name(folder: Path) -> str:
    """Name the adapted model: a folder within this one or on this machine, or one on the hub."""
    if not (name := str(_config(folder).get("base_model_name_or_path") or "")):
        raise LmkilnError(f"{folder / CONFIG} has no base_model_name_or_path.")
    for base in (folder / name, Path(name)):
        if (base / "config.json").is_file() and not is_adapter(base):
            return str(base.absolute())
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise LmkilnError(f"{folder} adapts {name}, which is not on this machine.")
    return f"hf:{name}"


def adapted_shape(folder: Path, shape: Shape) -> Shape:
    """Return the base's shape, with the vocabulary of any tables in the folder, and their tying."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(folder / WEIGHTS, "numpy") as file:
            names = [name for name in file.keys() if TABLE.search(name)]  # noqa: SIM118
            rows = [file.get_slice(x).get_shape()[0] for x in names if ".lora_" not in x]
    except (OSError, SafetensorError) as error:
        raise LmkilnError(f"Cannot read {folder / WEIGHTS}: {error}") from None
    config = _config(folder)
    is_apart = TABLE.search(" ".join(config.get("modules_to_save") or [])) or len(rows) < len(names)
    changes = {"tied_head": False} if is_apart and not config.get("ensure_weight_tying") else {}
    return shape.model_copy(update={"vocab_size": max(rows, default=shape.vocab_size), **changes})


def merge_into(network: Any, folder: Path, shape: Shape) -> None:
    """Add the folder's adapters to transformers' model of their base. `shape` is the result's."""
    from torch import nn

    from lmkiln.model.store import load_weights

    network.requires_grad_(False).resize_token_embeddings(shape.vocab_size, mean_resizing=False)
    table, head = network.get_input_embeddings(), network.get_output_embeddings()
    was_tied, head.weight = head.weight is table.weight, nn.Parameter(head.weight.clone())
    config, weights = _config(folder), network.state_dict()
    own = {
        name.removeprefix(PREFIX).replace(".base_layer", ""): x.float()
        for name, x in load_weights(folder / WEIGHTS).items()
    }
    for name in sorted(own, key=lambda name: ".lora_" in name):  # whole weights come first
        module, is_factor, factor = name.partition(".lora_")
        target = f"{module}.weight" if is_factor else name
        other = f"{module}.lora_{factor.replace('A', 'B')}" if is_factor else name
        if target not in weights or other not in own:
            raise LmkilnError(f"{folder / WEIGHTS} has {name}, which its base has no place for.")
        if is_factor and other == name:
            continue
        values = own[name]
        if is_factor:  # tables, and GPT-2's Conv1D, are stored as [inputs, outputs]
            values = _scale(config, module, len(values)) * own[other] @ values
            values = values if isinstance(network.get_submodule(module), nn.Linear) else values.T
        if values.shape != weights[target].shape:
            raise LmkilnError(f"{folder / WEIGHTS} has {name} in a size that its base lacks.")
        weights[target].copy_(weights[target] + values if is_factor else values)
    if was_tied and shape.head.is_tied:
        head.weight = table.weight
    network.requires_grad_(True)


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (x for key, x in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = next(own, config.get("lora_alpha", 8))
    return float(alpha / (rank**0.5 if config.get("use_rslora") else rank))
