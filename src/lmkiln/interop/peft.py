"""A folder of PEFT's: LoRA adapters, with the name of the model that they adapt."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkiln.errors import LmkilnError
from lmkiln.model.shape import Shape

if TYPE_CHECKING:
    from torch import Tensor

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
TABLE = re.compile(r"\b(embed_tokens|wte|lm_head)\b")
# Kinds of LoRA that compute something else, and starts that also change the base's weights.
VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "arrow_config"),
    *("alora_invocation_tokens", "target_parameters", "trainable_token_indices"),
)
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def _config(folder: Path) -> dict[str, Any]:
    try:
        config = dict(json.loads((folder / CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise LmkilnError(f"{folder / CONFIG} is damaged: {error}.") from None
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


def adapted(folder: Path, shape: Shape, base: "dict[str, Tensor]") -> "dict[str, Tensor]":
    """Merge the folder's adapters into its base's weights, which have transformers' names."""
    from lmkiln.model.store import load_weights

    config, weights = _config(folder), dict(base)
    own = {
        name.removeprefix(PREFIX).removeprefix("transformer.").replace(".base_layer", ""): x.float()
        for name, x in load_weights(folder / WEIGHTS).items()
    }
    embedding = next(name for name in base if name.endswith(("embed_tokens.weight", "wte.weight")))
    weights.setdefault("lm_head.weight", weights[embedding])
    weights |= {name: x for name, x in own.items() if ".lora_" not in name}
    for name in (name for name in own if ".lora_" in name):
        module, _, factor = name.partition(".lora_")
        other = f"{module}.lora_{factor.replace('A', 'B')}"
        if (target := f"{module}.weight") not in weights or other not in own:
            raise LmkilnError(f"{folder / WEIGHTS} has {name}, which its base has no place for.")
        if other != name:
            change = _scale(config, module, len(own[name])) * own[other] @ own[name]
            is_transposed = module.startswith("h.") or target == embedding  # GPT-2's, and a table
            if (change := change.T if is_transposed else change).shape != weights[target].shape:
                raise LmkilnError(f"{folder / WEIGHTS} has {name} in a size that its base lacks.")
            weights[target] = weights[target] + change
    if shape.head.is_tied:
        del weights["lm_head.weight"]
    return weights


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    names = (module, f"transformer.{module}")
    own = (x for key, x in patterns if any(re.fullmatch(rf"(.*\.)?({key})", n) for n in names))
    alpha = next(own, config.get("lora_alpha", 8))
    return float(alpha / (rank**0.5 if config.get("use_rslora") else rank))
