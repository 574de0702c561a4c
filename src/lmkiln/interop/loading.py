"""Open a model by its folder or its name on the hub, and store one that a run starts from."""

import glob
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkiln.config import TUNING_STAGES
from lmkiln.console import count, detail, warn
from lmkiln.data.config import TokenizerConfig
from lmkiln.data.tokenizer import INFO_FILE
from lmkiln.data.tokenizer.folder import TOKENIZER_FILES, folder_tokenizer
from lmkiln.data.tokenizer.sources import existing_tokenizer
from lmkiln.data.tokenizer.tokenizers import Tokenizer, load_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.files import read_json, replacing_folder, sha256, write_versioned
from lmkiln.interop import peft
from lmkiln.interop.hf_config import shape_of
from lmkiln.model.config import OPTIONAL_KEYS, model_keys
from lmkiln.model.shape import Shape, read_shape
from lmkiln.pretrained import using_transformers

if TYPE_CHECKING:
    from lmkiln.model.protocol import Model

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
CONFIGS = ("config.json", peft.CONFIG, peft.WEIGHTS)  # from which the shape is read
SMALL_FILES = (*CONFIGS, *TOKENIZER_FILES, INDEX)
VERSION = 1  # of origin.json


def model_files(folder: Path) -> dict[str, Path]:
    """List a model's files. PEFT's adapters have those of their base too, if that is local."""
    found = (x for pattern in _with_weights(folder) for x in sorted(folder.glob(pattern)))
    files = {path.relative_to(folder).as_posix(): path for path in found}
    if peft.is_adapter(folder) and not (base := peft.base_name(folder)).startswith("hf:"):
        files |= {f"base/{name}": path for name, path in model_files(Path(base)).items()}
    return files


def _with_weights(folder: Path) -> tuple[str, ...]:
    """Name all of a model's files, given the small ones. Shards that no index names are stale."""
    config, index = (read_json(folder / name) for name in ("config.json", INDEX))
    if (named := str(config.get("transformers_weights") or WEIGHTS)).endswith(".json"):
        index = read_json(folder / named)
    if not isinstance(shards := index.get("weight_map", {}), dict):
        raise LmkilnError(f"The index of {folder} is damaged: its weight_map is no object.")
    names = sorted({named, *map(str, shards.values())})
    if outside := [x for x in names if Path(x).is_absolute() or ".." in Path(x).parts]:
        raise LmkilnError(f"{folder} names the weights {outside[0]}, which are not within it.")
    return (SMALL_FILES[0], *map(glob.escape, names), *SMALL_FILES[1:])


def model_shape(name: str, base: Path = Path()) -> Shape:
    """Read a model's shape, without fetching its weights."""
    return _shape(locate(name, base, (*CONFIGS, INFO_FILE)), name)


def _shape(folder: Path, name: str) -> Shape:
    if peft.is_adapter(folder):
        return peft.adapted_shape(folder, model_shape(peft.base_name(folder)))
    if (folder / INFO_FILE).exists():
        return read_shape(folder)
    if not (folder / "config.json").is_file():
        raise LmkilnError(f"{name} is not a model: {_why_not(folder, name)}")
    from lmkiln.interop.hf_folder import read_config  # it imports torch

    config = read_config(folder, name, read_json(folder / "config.json"))
    with using_transformers(f"The config.json of {name} describes no model"):
        return shape_of(config)


def model_tokenizer(name: str, base: Path = Path()) -> Tokenizer:
    folder = locate(name, base, SMALL_FILES)
    return _tokenizer(folder, _shape(folder, name).context)


def _tokenizer(folder: Path, context: int) -> Tokenizer:
    if (folder / INFO_FILE).exists():
        return load_tokenizer(folder)
    if not peft.is_adapter(folder):
        return folder_tokenizer(folder, context)
    of_base = model_tokenizer(peft.base_name(folder))
    if not (folder / "tokenizer.json").exists():
        return of_base
    own = folder_tokenizer(folder, context)  # with no config.json, which has the base's stops
    stops = {*own.special.stops, *of_base.special.stops, of_base.end_of_text} - {own.end_of_text}
    return own.with_special(own.special.model_copy(update={"stops": sorted(stops)}))


def open_model(
    name: str, base: Path = Path(), trust_code: bool = False
) -> tuple["Model", Tokenizer]:
    """Load a model on the CPU, with its tokenizer. `base` is where a relative path starts."""
    shape = _shape(folder := locate(name, base, SMALL_FILES), name)
    tokenizer = _tokenizer(folder, shape.context)
    if tokenizer.vocab_size > shape.vocab_size:
        raise LmkilnError(
            f"{name} has a tokenizer of {tokenizer.vocab_size:,} tokens, and weights for only "
            f"{shape.vocab_size:,}."
        )
    import torch

    from lmkiln.interop.hf_folder import model_of, read_network
    from lmkiln.model.store import load_model

    if ((folder := locate(name, base, (*_with_weights(folder), "code/*.py"))) / INFO_FILE).exists():
        return load_model(folder, tokenizer.hash, torch.device("cpu"), trust_code), tokenizer
    whole = _whole(peft.base_name(folder), base) if peft.is_adapter(folder) else folder
    if (whole / INFO_FILE).exists():
        raise LmkilnError(f"{name} adapts {whole}, which should be a folder of transformers'.")
    if not any(file.endswith(".safetensors") for file in model_files(whole)):
        raise LmkilnError(f"{name} has no {WEIGHTS}, and lmkiln does not load pickles.")
    network = read_network(whole, name)
    if whole != folder:
        with using_transformers(f"The adapters of {name} do not fit their base"):
            peft.merge_into(network, folder, shape)
    if unapplied := tokenizer.special.unapplied:
        settings = ", ".join(f"{key} {value}" for key, value in unapplied.items())
        warn(f"{name} has {settings}, which transformers applies and lmkiln does not.")
    return model_of(network, name), tokenizer


def _whole(name: str, base: Path) -> Path:
    return locate(name, base, _with_weights(locate(name, base, SMALL_FILES)))


def locate(name: str, base: Path, patterns: tuple[str, ...]) -> Path:
    if not name.startswith("hf:"):
        return base / Path(name).expanduser()
    from lmkiln.data.hub.models import fetch_model  # slow to import

    return fetch_model(name[3:], patterns)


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
            for name, path in model_files(_whole(claims["init"], root)).items():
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
        raise LmkilnError(f"{key} is a {shape.arch}, and a model of your own cannot teach.")
    model, tokenizer = open_model(name, root)
    if key == "chat.teacher" and not model.shape.traits.packs:
        raise LmkilnError(f"{key} cannot read several conversations in one row. Choose another.")
    with replacing_folder(out) as new:
        save_model(model, tokenizer.hash, new)
        tokenizer.save(new)
