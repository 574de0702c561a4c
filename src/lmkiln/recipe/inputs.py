"""The user's own files as part of a recipe: their names and hashes.

They cannot be DVC dependencies, or every machine that lacks them would call the results stale.
Such a machine takes their hashes from the recipe that the workspace's dvc.lock names.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.console import say
from lmkiln.data.config import NAMED_SOURCES, DataConfig, files_under
from lmkiln.data.corpus.layout import SHARD_FORMAT, format_of
from lmkiln.data.corpus.local import find_files, used_files
from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError, suggest
from lmkiln.evaluation.config import EvalConfig
from lmkiln.files import read_versioned
from lmkiln.plugins.watch import Stamp, stamp
from lmkiln.recipe.hashing import VERSION, Hashes, changed_error, hash_files, memory_of
from lmkiln.recipe.params import Params
from lmkiln.workspace import lockfile, paths
from lmkiln.workspace.paths import home

SOURCE_KEYS: dict[str, tuple[str, tuple[str, ...]]] = {  # and what they may name besides a path
    "data": ("data.source", NAMED_SOURCES),
    "tokenizer": ("tokenizer.source", ("train", "gpt2")),
    "model": ("model.init", ("scratch",)),
    "chat": ("chat.source", ("none", "demo")),
}


def data_section(key: str) -> str:
    """Return the section that stands for one of `DataConfig.local_paths`."""
    return "data" if key == "source" else f"data.{key}"


def _local_sources(params: Params, root: Path) -> dict[str, tuple[str, dict[str, Path] | None]]:
    """Return each section's source as it is written, with its files if they are here."""
    base = home(root)
    sources: dict[str, tuple[str, dict[str, Path] | None]] = {}
    for key, source in params.data.local_paths.items():
        files = find_files(source, base)
        is_whole = not files or key.endswith("val_source")
        sources[data_section(key)] = (source, files if is_whole else used_files(files or {}))
    if params.tokenizer.is_local:
        path = base / Path(params.tokenizer.source).expanduser()
        sources["tokenizer"] = (
            params.tokenizer.source,
            {path.name: path} if path.is_file() else None,
        )
    if params.model.init != "scratch" and not params.model.init.startswith("hf:"):
        folder = base / Path(params.model.init).expanduser()
        if folder.resolve().is_relative_to((base / paths.ARTIFACTS).resolve()):
            raise LmkilnError(
                f"model.init is {params.model.init}, which this run would overwrite. Copy it out "
                f"of {paths.ARTIFACTS}/, and name the copy."
            )
        from lmkiln.interop.loading import model_files  # slow to import, and seldom needed

        sources["model"] = (params.model.init, model_files(folder) or None)
    if params.chat.is_local:
        from lmkiln.data.chat.reading import chat_files  # likewise

        sources["chat"] = (params.chat.source, chat_files(params.chat.source, base, Tally()))
    for name, file in params.eval.sources.items():
        if file:
            path = base / Path(file).expanduser()
            files = find_files(file, base) if path.is_dir() else {path.name: path}
            sources[f"task {name}"] = (file, files if path.exists() else None)
    return sources


def absent_sources(params: Params, root: Path) -> dict[str, str]:
    """Return the paths that params.yaml names and this machine lacks, by section."""
    sources = _local_sources(params, root).items()
    return {section: source for section, (source, files) in sources if files is None}


def reader_of(section: str) -> str:
    """Return the stage whose recipe has a section's files."""
    readers = {
        "data": "download",
        "tokenizer": "tokenizer",
        "model": "base",
        "chat": "conversations",
    }
    return readers.get(section.partition(".")[0], "tasks")


def present_hashes(params: Params, root: Path) -> dict[str, Hashes]:
    return {
        section: hash_files(files, memory_of(source, root))
        for section, (source, files) in _local_sources(params, root).items()
        if files is not None
    }


def input_hashes(params: Params, root: Path) -> dict[str, Hashes]:
    """Return the hashes of each section's files, for the sections whose source is a path."""
    result = {}
    for section, (source, files) in _local_sources(params, root).items():
        if files is None:
            result[section] = _recall(section, source, root)
        else:
            result[section] = hash_files(files, memory_of(source, root))
    for key, source in params.data.local_paths.items():
        shards = any(format_of(name) == SHARD_FORMAT for name in result[data_section(key)])
        if shards and key.endswith("val_source"):
            raise LmkilnError(f"data.{key} {source} should be text, and holds tokens.")
        if shards and params.tokenizer.source == "train":
            raise LmkilnError(
                f"data.{key} {source} holds tokens, not text, so no tokenizer can be "
                "trained on it. Set tokenizer.source to the one that made them."
            )
    return result


def files_read(stage: str, settings: Mapping[str, Any], root: Path) -> dict[str, Stamp]:
    """Return the stamps of the user's files that a stage reads.

    Raises unless they are its recipe's. A source that is not on this machine is left to the stage.
    """
    stamps: dict[str, Stamp] = {}
    for section, (source, files) in _local_sources(_params_of(stage, settings), root).items():
        if files is not None:
            stamps |= {str(path): stamp(path) for path in files.values()}
            if hash_files(files, memory_of(source, root)) != _listed(section, source, settings):
                raise changed_error(source)
    return stamps


def _params_of(stage: str, settings: Mapping[str, Any]) -> Params:
    """Return params that name a stage's own sources, and no others."""
    read = {"download": "data", "tokenizer": "tokenizer", "base": "model", "conversations": "chat"}
    if (name := read.get(stage, "eval")) not in settings or stage == "report":
        return Params()
    section = getattr(Params(), name)
    if name == "model":  # the recipe has only the keys that were stated
        return Params().model_copy(update={name: section.model_copy(update=settings[name])})
    return Params().model_copy(update={name: type(section)(**settings[name])})


def require_known(params: Params, root: Path) -> None:
    for section, source in absent_sources(params, root).items():
        _recall(section, source, root)


def _recall(section: str, source: str, root: Path) -> Hashes:
    """Find what an absent source held. dvc.lock decides, then whatever this machine has seen."""
    pulled, memory = root / paths.TEXT / "manifest.json", memory_of(source, root)
    manifest = json.loads(pulled.read_bytes()) if pulled.exists() else {}
    if locked := _locked_files(section, source, root):
        hashes = locked
    elif section == "data" and manifest.get("source") == source:
        hashes = manifest["files"]
    elif memory.exists():
        hashes = read_versioned(memory, VERSION)["files"]
    else:
        key, names = SOURCE_KEYS.get(section, (f"The file of {section} in eval.tasks", ()))
        if section.startswith("data."):
            key, names = section, NAMED_SOURCES if section.endswith(".source") else ()
        choices = f" It should be {', '.join(names)}, hf:ORG/NAME or a path." if names else ""
        raise LmkilnError(
            f"{key} is {source}: no such path in or relative to {home(root)} has files, and no "
            f"result made from it is known.{suggest(source, names)}{choices} To use another "
            f"machine's results without the files, bring its {paths.LOCK} and share its remote."
        )
    say(f"{source} is not on this machine. Using the results that were made from it.")
    return hashes


def _locked_files(section: str, source: str, root: Path) -> Hashes:
    """Return a source's files from the recipe in dvc.lock, if that recipe has the same source."""
    digest = lockfile.recipe_hash(lockfile.read_lock(home(root)), reader_of(section))
    if not digest or not (recipe := paths.past_recipe(root, digest)).exists():
        return {}
    return _listed(section, source, json.loads(recipe.read_bytes())["settings"])


def _listed(section: str, source: str, settings: Mapping[str, Any]) -> Hashes:
    """Return the files that a recipe lists for a section, if it has the same source."""
    files: Hashes = settings["files"]
    if reader_of(section) == "download":
        key = section.partition(".")[2] or "source"
        is_same = DataConfig(**settings["data"]).local_paths.get(key) == source
        return files_under(key, files) if is_same else {}
    if section in SOURCE_KEYS:
        return files if settings[section][SOURCE_KEYS[section][0].split(".")[1]] == source else {}
    task, prefix = section.removeprefix("task "), f"{section}: "
    if EvalConfig(**settings["eval"]).sources.get(task) != source:
        return {}
    return {name.removeprefix(prefix): files[name] for name in files if name.startswith(prefix)}
