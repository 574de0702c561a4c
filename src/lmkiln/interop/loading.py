"""Open a model by its folder or its name on the hub, and store one that a run starts from."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkiln.config import TUNING_STAGES
from lmkiln.console import count, detail
from lmkiln.data.config import TokenizerConfig
from lmkiln.data.tokenizer import INFO_FILE
from lmkiln.data.tokenizer.sources import existing_tokenizer, folder_tokenizer
from lmkiln.data.tokenizer.tokenizers import TEMPLATE_FILE, Tokenizer, load_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.files import replacing_folder, sha256, write_versioned
from lmkiln.interop import peft
from lmkiln.interop.hf_config import shape_of
from lmkiln.model.config import OPTIONAL_KEYS, model_keys
from lmkiln.model.shape import Shape, read_shape

if TYPE_CHECKING:
    from lmkiln.model.protocol import Model

WEIGHTS = "model*.safetensors"
TOKENIZER = ("config.json", peft.CONFIG, "tokenizer*", "vocab.json", "merges.txt", TEMPLATE_FILE)
FILES = (TOKENIZER[0], WEIGHTS, *TOKENIZER[1:], peft.WEIGHTS)
VERSION = 1  # of origin.json


def model_files(folder: Path) -> dict[str, Path]:
    """List a model's files. PEFT's adapters have those of their base too, if that is local."""
    files = {path.name: path for pattern in FILES for path in sorted(folder.glob(pattern))}
    if peft.is_adapter(folder) and not (base := peft.base_name(folder)).startswith("hf:"):
        files |= {f"base/{name}": path for name, path in model_files(Path(base)).items()}
    return files


def model_shape(name: str, base: Path = Path()) -> Shape:
    """Read a model's shape, without fetching its weights or importing torch."""
    folder = locate(name, base, ("config.json", peft.CONFIG, peft.WEIGHTS))
    if peft.is_adapter(folder):
        return peft.adapted_shape(folder, model_shape(peft.base_name(folder)))
    if (folder / INFO_FILE).exists():
        return read_shape(folder)
    return shape_of(_config(folder, name), name)


def model_tokenizer(name: str, base: Path = Path()) -> Tokenizer:
    folder = locate(name, base, TOKENIZER)
    if not peft.is_adapter(folder):
        return load_tokenizer(folder) if (folder / INFO_FILE).exists() else folder_tokenizer(folder)
    of_base = model_tokenizer(peft.base_name(folder))
    if not (folder / "tokenizer.json").exists():
        return of_base
    own = folder_tokenizer(folder)  # with no config.json, which has these two
    stops = sorted(
        {*own.special.stops, *of_base.special.stops, of_base.end_of_text} - {own.end_of_text}
    )
    lacking = {"max_length": of_base.special.max_length, "stops": stops}
    return own.with_special(own.special.model_copy(update=lacking))


def open_model(
    name: str, base: Path = Path(), trust_code: bool = False
) -> tuple["Model", Tokenizer]:
    """Load a model on the CPU, with its tokenizer. `base` is where a relative path starts."""
    shape, tokenizer = model_shape(name, base), model_tokenizer(name, base)
    if tokenizer.vocab_size > shape.vocab_size:
        raise LmkilnError(
            f"{name} has a tokenizer of {tokenizer.vocab_size:,} tokens, and weights for only "
            f"{shape.vocab_size:,}."
        )
    import torch

    from lmkiln.interop.hf_weights import load_hf, read_hf
    from lmkiln.model.store import load_model

    folder = locate(name, base, (*FILES, "code/*.py"))
    if (folder / INFO_FILE).exists():
        return load_model(folder, tokenizer.hash, torch.device("cpu"), trust_code), tokenizer
    if not peft.is_adapter(folder):
        return load_hf(read_hf(folder), shape, folder), tokenizer
    if ((adapted := locate(peft.base_name(folder), base, FILES)) / INFO_FILE).exists():
        raise LmkilnError(f"{name} adapts {adapted}, which should be a folder of transformers'.")
    return load_hf(peft.adapted(folder, shape, read_hf(adapted)), shape, folder), tokenizer


def locate(name: str, base: Path, patterns: tuple[str, ...]) -> Path:
    if not name.startswith("hf:"):
        return base / Path(name).expanduser()
    from huggingface_hub import snapshot_download

    from lmkiln.data.hub.failures import hub_errors, with_retries

    with hub_errors(name[3:], "A folder on this machine needs no network."):
        return Path(
            with_retries(lambda: snapshot_download(name[3:], allow_patterns=list(patterns)))
        )


def _why_not(folder: Path, name: str) -> str:
    if folder.parts[-3:] in [("artifacts", stage, "model") for stage in TUNING_STAGES]:
        stage = folder.parent.name
        return (
            f"no {stage} has been tuned there. Set {stage}.source, and then `lmkiln run` makes it."
        )
    if folder.parts[-2:] == ("artifacts", "model"):
        return "none has been trained there. In a workspace, `lmkiln run` makes it."
    if re.fullmatch(r"run-[0-9a-f-]+", name):
        return f"it is a run. `lmkiln runs --get {name}` puts its model in models/{name}."
    if not folder.exists() and re.fullmatch(r"[\w-]+/[\w.-]+", name) and not folder.parent.exists():
        return f"there is no such folder. If it is on the hub, write hf:{name}."
    fault = "it has no config.json" if folder.is_dir() else "there is no such folder"
    return f"{fault}. Name a model's folder, such as artifacts/model, or hf:ORG/NAME."


def _config(folder: Path, name: str) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise LmkilnError(f"{name} is not a model: {_why_not(folder, name)}") from None
    except ValueError as error:
        raise LmkilnError(f"The config.json of {name} is damaged: {error}.") from None
    if not isinstance(config, dict):
        raise LmkilnError(f"The config.json of {name} should hold an object.")
    return config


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

            if peft.is_adapter(locate(claims["init"], root, (peft.CONFIG,))):
                origin = {"init": claims["init"], "was_adapter": True}
                write_versioned(new / "origin.json", VERSION, origin)
            model, tokenizer = open_model(claims["init"], root)
            save_model(model, tokenizer.hash, new)
            tokenizer.save(new)
    digest = sha256(out / "model.safetensors")
    detail(f"{claims['init']}: {count(shape.parameters)} parameters, hash {digest[:12]}")


def store_teacher(key: str, name: str, root: Path, out: Path) -> None:
    """Store a teacher in lmkiln's format, so that any machine can train with it."""
    from lmkiln.model.store import save_model

    if (shape := model_shape(name, root)).is_custom:
        raise LmkilnError(f"{key} is a {shape.arch}, and should have a built-in architecture.")
    model, tokenizer = open_model(name, root)
    with replacing_folder(out) as new:
        save_model(model, tokenizer.hash, new)
        tokenizer.save(new)
