"""Write the workspace's architecture as one plain PyTorch file, and point params.yaml at it."""

from pathlib import Path
from typing import Any

from lmkiln.config import is_plugin
from lmkiln.errors import LmkilnError
from lmkiln.files import write_text
from lmkiln.model.config import OPTIONAL_KEYS, model_keys
from lmkiln.recipe.params import Params, validate_value
from lmkiln.recipe.params_file import load_params, set_params


def eject_model(root: Path, file: str) -> dict[str, Any]:
    """Write the file, and return the keys of params.yaml that were set for it."""
    params, entry = load_params(root), f"{file}:Model"
    if is_plugin(params.model.arch):
        raise LmkilnError(f"model.arch is your own already: {params.model.arch}.")
    if params.model.init != "scratch":
        raise LmkilnError(
            f"The weights of {params.model.init} would not fit an ejected model. "
            "Set model.init to scratch."
        )
    validate_value("model.arch", entry)
    if (root / file).exists():
        raise LmkilnError(f"{file} exists. Name a new file with --out.")
    values = {"model.arch": entry} | _same_recipe(params, entry)
    from lmkiln.model.ejected import model_source  # it imports torch

    source = model_source(params.train.model_for(params.model).shape(1))
    set_params(root, values, lambda _: write_text(root / file, source))
    return values


def _same_recipe(params: Params, entry: str) -> dict[str, Any]:
    """Return the keys to set so that each `auto` that follows the architecture keeps its value."""
    ejected = params.model.model_copy(update={"arch": entry})
    was, now = (model_keys(model.shape(1)) for model in (params.model, ejected))
    values = {f"model.{key}": was[key] for key in OPTIONAL_KEYS if was[key] != now[key]}
    rate, new_rate = (params.train.resolved(model).lr for model in (params.model, ejected))
    if rate != new_rate:
        values["train.lr"] = rate
    if set(params.export.formats) - {"hf"}:  # no other runtime takes a model's own code
        values["export.formats"] = [name for name in params.export.formats if name == "hf"]
        if params.export.quantize != "f16" or not values["export.formats"]:
            values["export.quantize"] = "none"
    return values
