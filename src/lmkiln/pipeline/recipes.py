"""The recipe stage: write one recipe file for each module in stages/."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

from lmkiln.config import Config
from lmkiln.console import warn
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, text_md5, to_json, write_text
from lmkiln.migrations.workspace import rekey_lock, upgrade_files
from lmkiln.plugins.plugin import Plugin
from lmkiln.plugins.trust import trust
from lmkiln.recipe.code import code_hashes, has_users_modules, plugin_names, read_plugins
from lmkiln.recipe.opened import added_deps_text, with_opened
from lmkiln.recipe.params import Params
from lmkiln.recipe.params_file import load_params
from lmkiln.recipe.recipe import VERSION, Launch, StageSettings
from lmkiln.recipe.sources import Files, local_sources, source_hashes
from lmkiln.storage.runs import remove_finished
from lmkiln.training.rewards import own_reward
from lmkiln.workspace import paths

BUILT_IN = (
    *("base", "tasks", "conversations", "preferences", "prompts", "download", "clean", "tokenizer"),
    *("tokenize", "tune", "train", "chat", "dpo", "grpo", "evaluate", "sample", "export", "report"),
)
SETTINGS: dict[str, type[StageSettings]] = {
    **{stage: import_module(f"lmkiln.pipeline.{stage}").Settings for stage in BUILT_IN},
    "launch": Launch,
}


def start_run(root: Path) -> None:
    """Write the recipes, check the user's code, and remove the checkpoints of finished runs."""
    is_upgraded = upgrade_files(root)
    texts = recipe_texts(params := load_params(root), root)
    if rekey_lock(root, texts) or is_upgraded:  # and DVC has already read the old files
        raise LmkilnError("The workspace has been upgraded to this version of lmkiln. Run again.")
    lr, adam_lr = params.train.lr, params.train.adam_lr
    if params.model.lora_rank and "auto" not in (lr, adam_lr) and lr != adam_lr:
        warn(f"train.lr has no effect: only adapters are trained, at train.adam_lr ({adam_lr}).")
    for path, text in _recipe_files(texts, root).items():
        write_text(path, text)
    remove_finished(root)
    _check_plugins(params, root)


def are_written(texts: dict[str, str], root: Path) -> bool:
    """Return whether the recipe stage, as lmkiln ships it, would write nothing new."""
    files = _recipe_files(texts, root).items()
    is_same = all(path.exists() and path.read_bytes() == text.encode() for path, text in files)
    return is_same and not code_hashes("recipe", root)


def _recipe_files(texts: dict[str, str], root: Path) -> dict[Path, str]:
    return {
        root / paths.ADDED_DEPS: added_deps_text(root),
        **{root / paths.recipe_path(stage): text for stage, text in texts.items()},
        **{paths.past_recipe(root, text_md5(text)): text for text in texts.values()},
    }


def recipe_texts(params: Params, root: Path, files: Files | None = None) -> dict[str, str]:
    """Return the text of each stage's recipe file. `files` stands in for the user's files."""
    if files is None:
        files = {x: source_hashes(x, root) for x in local_sources(params.model_dump())}
        _refuse_misplaced_shards(params, files)
    texts = {}
    for stage, (settings, code) in _recipes(params, root, files).items():
        revision = 1 + len(SETTINGS.get(stage, StageSettings).corrections)
        recipe = {"version": VERSION, "settings": settings, "revision": revision, "code": code}
        texts[stage] = with_opened(stage, to_json(recipe), root)
    return texts


def _recipes(
    params: Params, root: Path, files: Files
) -> dict[str, tuple[dict[str, Any], dict[str, str]]]:
    """Return each stage's settings and code.

    A stage of the user's gets the section of its own name, from the top of params.yaml or from
    `custom`. The rest of `custom` goes to each stage that runs the user's code.
    """
    dumped = {stage: kind.of(params, files).model_dump() for stage, kind in SETTINGS.items()}
    settings = {
        k: {name: x for name, x in own.items() if x is not None} for k, own in dumped.items()
    }
    custom = json.loads(json.dumps(params.custom, sort_keys=True))  # key order is no change
    for name in sorted({path.stem for path in root.glob("stages/[!_]*.py")} - settings.keys()):
        if isinstance(section := dict(params).get(name), Config):
            settings[name] = {name: section.model_dump()}
        else:
            settings[name] = {name: custom.pop(name) if isinstance(custom.get(name), dict) else {}}
    recipes = {}
    for stage, own in settings.items():
        code = code_hashes(stage, root, plugin_names(own))
        recipes[stage] = (
            own | ({"custom": custom} if custom and has_users_modules(code) else {}),
            code,
        )
    return recipes


def _refuse_misplaced_shards(params: Params, files: Files) -> None:
    from lmkiln.data.corpus.layout import SHARD_FORMAT, format_of

    for source, names in files.items():
        if source.section != "data" or SHARD_FORMAT not in map(format_of, names):
            continue
        if source.key.endswith("val_source"):
            raise LmkilnError(f"{source.key} {source.path} should be text, and holds tokens.")
        if params.tokenizer.source == "train":
            raise LmkilnError(
                f"{source.key} {source.path} holds tokens, not text, so no tokenizer can be "
                "trained on it. Set tokenizer.source to the one that made them."
            )


def runs_users_code(params: Params, root: Path) -> bool:
    return any(has_users_modules(code) for _, code in _recipes(params, root, {}).values())


def workspace_plugins(params: Params, root: Path) -> dict[str, Plugin]:
    """Read every plugin that params.yaml names."""
    return read_plugins(_recipes(params, root, {})["report"][0], root)


def _check_plugins(params: Params, root: Path) -> None:
    """Check a user's code before anything is downloaded, once for each version."""
    plugins = workspace_plugins(params, root)
    for plugin in plugins.values():
        trust(plugin, paths.home(root))
    versions = [[plugin.entry, plugin.digest, plugin.custom] for plugin in plugins.values()]
    passed = paths.home(root) / paths.CHECKED / digest([versions, params.model.model_dump()])[:16]
    if params.grpo.is_on and (reward := plugins.get(params.grpo.reward)):
        own_reward(reward)
    if plugins.keys() & {params.model.arch, params.train.optimizer} and not passed.exists():
        from lmkiln.tuning.tune import check_plugins  # other recipes need not wait for torch
        from lmkiln.tuning.workload import workload_of

        vocab_size = params.tokenizer.resolved().vocab_size  # a guess; tune checks the real one
        check_plugins(workload_of(params.model, params.train, vocab_size, None, plugins))
        write_text(passed, "")
