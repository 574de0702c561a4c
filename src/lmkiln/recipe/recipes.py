"""One recipe file for each stage: the settings and the code that its result depends on.

DVC records a stage's parameters after the stage ends, so an edit made during training would be
filed as that run's. Recipes are written before anything runs, and stages read nothing else.
"""

import json
from pathlib import Path
from typing import Any

from lmkiln.config import Config, is_plugin
from lmkiln.console import warn
from lmkiln.data.config import (
    CLEANING_KEYS,
    INHERITED_KEYS,
    WEIGHT_KEYS,
    ConversationsConfig,
    DataConfig,
    TokenizerConfig,
    file_label,
)
from lmkiln.files import to_json, write_text
from lmkiln.plugins.plugin import Plugin
from lmkiln.plugins.trust import trust
from lmkiln.recipe.added_deps import added_deps_text
from lmkiln.recipe.code import code_hashes
from lmkiln.recipe.corrections import corrections_of, is_own_text, revision_of, settings_at
from lmkiln.recipe.first_release import first_keys
from lmkiln.recipe.hashing import Hashes, dvc_hash
from lmkiln.recipe.inputs import absent_sources, data_section, input_hashes, reader_of
from lmkiln.recipe.needs import shareable
from lmkiln.recipe.opened import with_opened
from lmkiln.recipe.params import Params, claims_of
from lmkiln.recipe.plugins import plugin_names, read_plugins
from lmkiln.recipe.reading import VERSION
from lmkiln.recipe.shipped import edited_modules
from lmkiln.workspace import idle, lockfile, paths
from lmkiln.workspace.paths import recipe_path

TUNED_FOR = ("tokens", "batch_tokens", "optimizer", "epochs", "max_epochs", "lineage")


def canonical(section: str, config: Config) -> dict[str, Any]:
    """Dump a section, without the keys that lmkiln 0.1.0 lacked and that are at their default.

    A new key's default is the behaviour from before the key, so adding one makes nothing stale.
    """
    fields = type(config).model_fields
    return {
        key: value
        for key, value in config.model_dump().items()
        if key in first_keys(section) or getattr(config, key) != fields[key].default
    }


def _canonical_data(data: DataConfig) -> dict[str, Any]:
    """Dump `data` without a mixture's weights, and without the single source that it replaces."""
    if not data.mix:
        return canonical("data", data)
    kept = {key: getattr(data, key) for key in (*INHERITED_KEYS, *CLEANING_KEYS, "val_source")}
    return canonical("data", DataConfig(**kept)) | {"mix": [x.canonical() for x in data.mix]}


def _weighted(data: DataConfig) -> list[dict[str, Any]]:
    weights = data.weights
    return [x.canonical() | dict(zip(WEIGHT_KEYS, weights[x.name], strict=True)) for x in data.mix]


def stage_settings(params: Params, files: dict[str, Hashes]) -> dict[str, dict[str, Any]]:
    """Return each built-in stage's settings in canonical form.

    `1M` for `1000000`, or `auto` for its value, is no change.
    """
    data, hardware = _canonical_data(params.data), canonical("hardware", params.hardware)
    fetched = {key: value for key, value in data.items() if key not in CLEANING_KEYS}
    weights = {name: list(both) for name, both in params.data.weights.items()}
    tasks = {
        "eval": params.eval.model_dump(include={"tasks"}),
        "files": {
            f"{section}: {name}": digest
            for section, hashes in files.items()
            for name, digest in hashes.items()
            if section.startswith("task ")
        },
    }
    model = canonical("model", params.model.resolved())
    train = canonical("train", params.train.resolved(params.model))
    tokenizer = canonical("tokenizer", params.tokenizer.resolved())
    inherited = canonical("tokenizer", TokenizerConfig(source="init").resolved())
    continues = params.model.init != "scratch"
    # Data that an extension has enlarged keeps the tokenizer that its first part gave.
    enlarged = [run.data_tokens for run in params.train.lineage if run.data_tokens]
    enlarged = enlarged if params.tokenizer.source == "train" else []
    recipe = {
        "data": data | ({"mix": _weighted(params.data)} if weights else {}),
        "tokenizer": tokenizer,
        "model": model,
        "train": train,
        **{name: canonical(name, getattr(params, name)) for name in ("eval", "sample", "export")},
    }
    chat, read = params.chat.model_dump(), ConversationsConfig.model_fields
    conversations = {"chat": {key: chat[key] for key in read}, "files": files.get("chat", {})}
    if params.chat.is_local and params.data.encoding != "auto":
        conversations["data"] = {"encoding": params.data.encoding}
    download = {
        "data": fetched,
        "files": {
            file_label(key) + name: digest
            for key in params.data.local_paths
            for name, digest in files.get(data_section(key), {}).items()
        },
    }
    # Shards from before passages were cut are made again. A new revision would change the keys
    # that a mixture's shards hold, and so retrain even where nothing is cut.
    cutting = {"validation": {"passages": "cut out of training"}} if is_own_text(download) else {}
    tuning = {
        "chat": {key: chat[key] for key in chat if key not in read},
        "model": {"init": model["init"]},
    }
    if is_plugin(params.model.arch):
        tuning["model"]["arch"] = params.model.arch
    if chatting := params.chat.is_on:
        recipe["chat"] = chat
    shared = shareable(recipe, files)
    texts = shared["data"].get("mix") or [shared["data"]]
    return {
        "base": {
            "model": claims_of(params),
            "tokenizer": tokenizer if continues else inherited,
            "files": files.get("model", {}),
        },
        "tasks": tasks | {"eval": {k: x for k, x in recipe["eval"].items() if k != "limit"}},
        "download": download,
        "clean": {
            "data": {key: data[key] for key in CLEANING_KEYS if key in data},
            **(tasks if params.data.decontaminate else {}),
        },
        # With none of the later keys it is idle, so that earlier results need not be fetched.
        "describe": {"data": {key: True for key in data if key not in first_keys("data")}},
        "tokenizer": {
            "tokenizer": inherited if continues else tokenizer,
            "files": files.get("tokenizer", {}),
            **({"data": {"tokens": enlarged[0]}} if enlarged else {}),
        },
        "tokenize": {"data": params.data.model_dump(include={"tokens"}), **cutting},
        "tune": {
            "model": model,
            "train": {key: train[key] for key in TUNED_FOR if key in train},
            "hardware": hardware,
        },
        "train": {"model": model, "train": train, **({"mix": weights} if weights else {})},
        # No stage depends on this one: train reads it, and no change to it makes a model stale.
        "launch": {
            "hardware": params.hardware.model_dump(),
            "checkpoint": params.checkpoint.model_dump(),
            "logging": params.logging.model_dump(),
            "export": params.export.model_dump(),
        },
        "conversations": conversations if chatting else {"data": {}},  # or else they are idle
        "chat": tuning if chatting else {"data": {}},
        "evaluate": {"eval": recipe["eval"]},
        "sample": {"sample": recipe["sample"]},
        "export": {
            "export": recipe["export"],
            "data": {"source": ", ".join(x["source"] for x in texts)},
            "model": {"init": shared["model"]["init"]},
            "train": {"tokens": train["tokens"]},
            **({"chat": {"source": shared["chat"]["source"]}} if chatting else {}),
        },
        "report": shared,
    }


def recipe_text(
    stage: str, settings: dict[str, Any], root: Path, revision: int | None = None
) -> str:
    code = code_hashes(
        stage, root, revision or revision_of(stage, settings), plugin_names(settings)
    )
    return to_json({"version": VERSION, "settings": settings, "code": code})


def workspace_settings(
    params: Params, root: Path, files: dict[str, Hashes]
) -> dict[str, dict[str, Any]]:
    """Return the settings of every module in stages/.

    A stage that `stage_settings` does not list gets the section of its own name, from the top of
    params.yaml or from `custom`. The rest of `custom` goes to each stage that runs the user's code.
    """
    settings = stage_settings(params, files)
    for name in idle.OUTPUTS:  # a workspace may have had a stage of that name first
        if (file := root / f"stages/{name}.py").exists() and not idle.knows(file, name):
            del settings[name]
    shared = json.loads(json.dumps(params.custom, sort_keys=True))  # key order is no change
    for name in sorted({path.stem for path in root.glob("stages/[!_]*.py")} - settings.keys()):
        if isinstance(section := dict(params).get(name), Config) and name not in idle.OUTPUTS:
            settings[name] = {name: canonical(name, section)}
        else:
            settings[name] = {name: shared.pop(name) if isinstance(shared.get(name), dict) else {}}
    for name, own in settings.items():
        if shared and edited_modules(name, root, plugin_names(own))[0]:
            settings[name] = own | {"custom": shared}
    return settings


def recipe_texts(params: Params, root: Path) -> dict[str, str]:
    settings = workspace_settings(params, root, input_hashes(params, root))
    texts = {stage: recipe_text(stage, own, root) for stage, own in settings.items()}
    for stage, own in settings.items():  # a correction waits for a machine that has the files
        locked = uncorrected(stage, own, root)
        if locked and stage in map(reader_of, absent_sources(params, root)):
            texts[stage] = locked[1]
    return {stage: with_opened(stage, text, root) for stage, text in texts.items()}


def recipes_are_written(params: Params, root: Path) -> bool:
    """Return whether `write_recipes`, in a stage that is not edited, would write nothing new."""
    is_new = not (root / paths.RECIPES).exists()
    if is_new or absent_sources(params, root) or any(edited_modules("recipe", root)):
        return False
    if not (deps := root / paths.ADDED_DEPS).exists() or deps.read_text("utf-8") != added_deps_text(
        root
    ):
        return False
    return all(
        path.exists() and path.read_bytes() == text.encode()
        for stage, text in recipe_texts(params, root).items()
        for path in (root / recipe_path(stage), paths.past_recipe(root, dvc_hash(text)))
    )


def runs_users_code(params: Params, root: Path) -> bool:
    settings = workspace_settings(params, root, {}).items()
    return any(edited_modules(stage, root, plugin_names(own))[0] for stage, own in settings)


def workspace_plugins(params: Params, root: Path) -> dict[str, Plugin]:
    """Read every plugin that params.yaml names."""
    return read_plugins(workspace_settings(params, root, {})["report"], root)


def uncorrected(stage: str, settings: dict[str, Any], root: Path) -> tuple[int, str] | None:
    """Return the revision and text of dvc.lock's recipe, if only corrections have changed it."""
    for revision in [1, *corrections_of(stage, settings)][:-1]:
        earlier = recipe_text(stage, settings_at(stage, settings, revision), root, revision)
        if dvc_hash(earlier) == lockfile.recipe_hash(lockfile.read_lock(root), stage):
            return revision, earlier
    return None


def corrections_since(stage: str, text: str, root: Path) -> tuple[str, ...]:
    """Return what lmkiln has corrected in a stage since dvc.lock's result for the same recipe."""
    settings = json.loads(text)["settings"]
    if not (locked := uncorrected(stage, settings, root)) or locked[1] == text:
        return ()
    return tuple(fault for n, fault in corrections_of(stage, settings).items() if n > locked[0])


def write_recipes(params: Params, root: Path) -> None:
    lr, adam_lr = params.train.lr, params.train.adam_lr
    if params.model.lora_rank and "auto" not in (lr, adam_lr) and lr != adam_lr:
        warn(f"train.lr has no effect: only adapters are trained, at train.adam_lr ({adam_lr}).")
    for name in (str(paths.GRAPH), "stages/clean.py", "stages/tokenize.py"):
        if params.data.cleans and not idle.knows(root / name, "clean"):
            warn(f"The text is not cleaned: your {name} lacks that step. Merge lmkiln's into it.")
    for name in (str(paths.GRAPH), "stages/chat.py"):
        if params.chat.is_on and not idle.knows(root / name, "chat"):
            warn(f"No chat is tuned: your {name} lacks that step. Merge lmkiln's into it.")
    for plugin in workspace_plugins(params, root).values():
        trust(plugin, paths.home(root))
    write_text(root / paths.ADDED_DEPS, added_deps_text(root))
    for stage, text in recipe_texts(params, root).items():
        write_text(root / recipe_path(stage), text)
        write_text(paths.past_recipe(root, dvc_hash(text)), text)
        for fault in corrections_since(stage, text, root):
            warn(f"The result of {stage} is stale, since lmkiln has corrected a fault: {fault}.")
