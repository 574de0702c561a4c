"""The model that `model.init` names, checked against params.yaml and stored in lmkiln's format."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.console import count, detail
from lmkiln.data.config import TokenizerConfig
from lmkiln.data.tokenizer.sources import existing_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.files import replacing_folder, sha256, write_versioned
from lmkiln.interop.loading import (
    FILES,
    locate,
    model_files,
    model_shape,
    model_tokenizer,
    open_model,
)
from lmkiln.model.config import OPTIONAL_KEYS, model_keys
from lmkiln.model.shape import Shape

VERSION = 1  # of origin.json


def values_from(name: str, context: int, root: Path) -> dict[str, Any]:
    """Return the keys of params.yaml that follow from starting with that model."""
    shape = model_shape(name, root)
    keys = model_keys(shape)
    if shape.kv_heads == shape.heads:
        keys["kv_heads"] = "auto"
    if not shape.is_custom:  # `auto` takes the model's own
        keys |= {key: "auto" for key in OPTIONAL_KEYS if key != "head_size" or not shape.head_dim}
    values = {f"model.{key}": value for key, value in keys.items()}
    return values | {"model.context": min(context, shape.context), "tokenizer.source": "init"}


def check_claims(claims: Mapping[str, Any], tokenizer: TokenizerConfig, root: Path) -> Shape:
    """Refuse the `model` keys of params.yaml that contradict `model.init`, and return its shape."""
    name = claims["init"]
    shape = model_shape(name, root)
    if shape.is_custom:  # its code must be named, since the folder's own is never run
        claims = {"arch": "not given", **claims}
    wrong = [
        f"model.{key} is {claims[key]}, and {name} has {value}."
        for key, value in model_keys(shape).items()
        if key != "context" and claims.get(key, value) != value
    ]
    if claims["context"] > shape.context:
        wrong.append(f"model.context is {claims['context']}, and {name} has {shape.context}.")
    if tokenizer.source != "init" and (
        existing_tokenizer(tokenizer, root).hash != model_tokenizer(name, root).hash
    ):
        wrong.append(f"tokenizer.source is {tokenizer.source}, and {name} has another tokenizer.")
    if wrong:
        raise LmkilnError(" ".join(wrong) + f" `lmkiln set model.init={name}` takes its values.")
    return shape


def store_base(claims: Mapping[str, Any], config: TokenizerConfig, root: Path, out: Path) -> None:
    """The base stage: store the model that `model.init` names in lmkiln's format."""
    with replacing_folder(out) as new:
        write_versioned(new / "origin.json", VERSION, {"init": claims["init"]})
        if claims["init"] == "scratch":
            return
        if (shape := check_claims(claims, config, root)).is_custom:
            # Only its weights are taken. The code that runs is the workspace's.
            for name, path in model_files(locate(claims["init"], root, FILES)).items():
                shutil.copyfile(path, new / name)
        else:
            from lmkiln.model.store import save_model  # a run from scratch need not wait for torch

            model, tokenizer = open_model(claims["init"], root)
            save_model(model, tokenizer.hash, new)
            tokenizer.save(new)
    digest = sha256(out / "model.safetensors")
    detail(f"{claims['init']}: {count(shape.parameters)} parameters, hash {digest[:12]}")
