"""One recipe file for each stage: the settings and the code that its result depends on.

DVC records a stage's parameters after the stage ends, so an edit made during training would be
filed as that run's. Recipes are written before anything runs, and stages read nothing else.
"""

import hashlib
from pathlib import Path
from typing import Any

from lmkiln.data.config import TokenizerConfig
from lmkiln.files import to_json, write_text
from lmkiln.pipeline import paths
from lmkiln.pipeline.code import code_hashes
from lmkiln.pipeline.inputs import Hashes, input_hashes
from lmkiln.pipeline.params import Params, claims_of
from lmkiln.pipeline.stage import VERSION, recipe_path


def stage_settings(params: Params, files: dict[str, Hashes]) -> dict[str, dict[str, Any]]:
    """Values in canonical form: `1M` for `1000000`, or `auto` for its value, is no change."""
    model = params.model.resolved().model_dump()
    train = params.train.resolved(params.model).model_dump()
    tokenizer = params.tokenizer.resolved().model_dump()
    inherited = TokenizerConfig(source="init").resolved().model_dump()
    continues = params.model.init != "scratch"
    recipe = {
        "data": params.data.model_dump(),
        "tokenizer": tokenizer,
        "model": model,
        "train": train,
        **params.model_dump(include={"eval", "sample", "export"}),
    }
    return {
        "base": {
            "model": claims_of(params),
            "tokenizer": tokenizer if continues else inherited,
            "files": files.get("model", {}),
        },
        "tasks": {
            "eval": params.eval.model_dump(include={"tasks"}),
            "files": {
                f"{section}: {name}": digest
                for section, hashes in files.items()
                for name, digest in hashes.items()
                if section.startswith("task ")
            },
        },
        "download": {"data": params.data.model_dump(), "files": files.get("data", {})},
        "tokenizer": {
            "tokenizer": inherited if continues else tokenizer,
            "files": files.get("tokenizer", {}),
        },
        "tokenize": {"data": params.data.model_dump(include={"tokens"})},
        "tune": {
            "model": model,
            "train": {key: train[key] for key in ("tokens", "batch_tokens", "optimizer")},
            "hardware": params.hardware.model_dump(),
        },
        "train": {"model": model, "train": train},
        # No stage depends on this one: train reads it, and no change to it makes a model stale.
        "launch": {
            "hardware": params.hardware.model_dump(),
            "checkpoint": params.checkpoint.model_dump(),
            "logging": params.logging.model_dump(),
            "export": params.export.model_dump(),
        },
        "evaluate": {"eval": params.eval.model_dump()},
        "sample": {"sample": params.sample.model_dump()},
        "export": {
            "export": recipe["export"],
            "data": params.data.model_dump(include={"source"}),
            "model": {"init": model["init"]},
            "train": {"tokens": train["tokens"]},
        },
        "report": recipe,
    }


def recipe_texts(params: Params, root: Path) -> dict[str, str]:
    return {
        stage: to_json({"version": VERSION, "settings": settings, "code": code_hashes(stage, root)})
        for stage, settings in stage_settings(params, input_hashes(params, root)).items()
    }


def dvc_hash(text: str) -> str:
    """What dvc.lock would record for a file with this text."""
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def write_recipes(params: Params, root: Path) -> None:
    for stage, text in recipe_texts(params, root).items():
        write_text(root / recipe_path(stage), text)
        # dvc.lock keeps only the hash. This copy lets `lmkiln status` name the key that differs.
        write_text(root / paths.PAST_RECIPES / f"{dvc_hash(text)}.json", text)
