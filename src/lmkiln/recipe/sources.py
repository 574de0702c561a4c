"""The user's own files as part of a recipe: their names and hashes.

They cannot be DVC dependencies, or every machine that lacks them would call the results stale.
Such a machine takes their hashes from the recipe that the workspace's dvc.lock names.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.config import TUNING_STAGES
from lmkiln.console import say
from lmkiln.data.config import (
    NAMED_SOURCES,
    ConversationsConfig,
    DataConfig,
    RecordsConfig,
    file_label,
    files_under,
)
from lmkiln.data.task_items import parse_sources
from lmkiln.errors import LmkilnError, suggest
from lmkiln.files import read_versioned, sha256, write_versioned
from lmkiln.workspace import lockfile, paths

VERSION = 1  # of the cached hashes

Hashes = dict[str, str]  # by file name
Sections = Mapping[str, Any]  # of params.yaml or of a recipe

# The stage that reads each section's files.
READERS = {
    "data": "download",
    "tokenizer": "tokenizer",
    "model": "base",
    "train": "base",
    "chat": "conversations",
    "dpo": "preferences",
    "grpo": "prompts",
    "eval": "tasks",
}
# What these keys may name besides a path or hf:ORG/NAME.
NAMES = {
    "tokenizer.source": ("train", "gpt2", "init"),
    "model.init": ("scratch",),
    **dict.fromkeys(("train.teacher", "chat.teacher"), ("none",)),
    "chat.source": ("none", *ConversationsConfig.demos),
    **dict.fromkeys(("dpo.source", "grpo.source"), ("none", *RecordsConfig.demos)),
}
TEACHER = "teacher: "  # begins the names of its files in a recipe


@dataclass(frozen=True)
class LocalSource:
    """A key that names a file, a folder or a glob."""

    key: str  # as data.mix.code.source, or eval.tasks.NAME
    path: str  # as it is written

    @property
    def section(self) -> str:
        return self.key.partition(".")[0]

    @property
    def stage(self) -> str:
        return READERS[self.section]

    @property
    def label(self) -> str:
        """What the names of its files begin with in a recipe."""
        if self.section == "eval":
            return f"task {self.key.removeprefix('eval.tasks.')}: "
        if self.key.endswith(".teacher"):
            return TEACHER
        return file_label(self.key.removeprefix("data.")) if self.section == "data" else ""

    def find(self, root: Path) -> dict[str, Path] | None:
        """Return its files by name, or None if it is not on this machine."""
        # These are slow to import, and most runs have no files of their own.
        from lmkiln.data.chat.reading import chat_files
        from lmkiln.data.corpus.local import find_files, used_files
        from lmkiln.data.corpus.tally import Tally

        path = (home := paths.home(root)) / Path(self.path).expanduser()
        if self.section == "model" or self.label == TEACHER:
            from lmkiln.interop.loading import model_files

            if path.resolve().is_relative_to((home / paths.ARTIFACTS).resolve()):
                raise LmkilnError(
                    f"{self.key} is {self.path}, which this run would overwrite. Copy it with "
                    "`lmkiln runs --get RUN`, and name the copy."
                )
            return model_files(path) or None
        if self.section in TUNING_STAGES:
            return chat_files(self.path, home, Tally(), self.section)
        if self.section == "data" or (self.section == "eval" and path.is_dir()):
            files = find_files(self.path, home)
            is_training_text = self.section == "data" and self.key.endswith(".source")
            return used_files(files) if files and is_training_text else files
        return {path.name: path} if path.is_file() else None

    def listed(self, settings: Sections) -> Hashes:
        """Return its files as a recipe lists them; none if that recipe has another path."""
        if self not in local_sources({self.section: settings.get(self.section, {})}):
            return {}
        files: Hashes = settings["files"]
        if self.section == "data":
            return files_under(self.key.removeprefix("data."), files)
        own = (
            x
            for x in files
            if x.startswith(self.label) and (self.label or not x.startswith(TEACHER))
        )
        return {name.removeprefix(self.label): files[name] for name in own}


Files = dict[LocalSource, Hashes]


def local_sources(sections: Sections) -> list[LocalSource]:
    data = DataConfig(**sections.get("data", {}))
    found = {f"data.{key}": path for key, path in data.local_paths.items()}
    for key, names in NAMES.items():
        section, leaf = key.split(".")
        value = sections.get(section, {}).get(leaf, names[0])
        if value not in names and not value.startswith("hf:"):
            found[key] = value
    tasks = parse_sources(sections.get("eval", {}).get("tasks", []))
    found |= {f"eval.tasks.{name}": file for name, file in tasks.items() if file}
    return [LocalSource(key, path) for key, path in found.items()]


def absent_sources(sections: Sections, root: Path) -> list[LocalSource]:
    return [source for source in local_sources(sections) if source.find(root) is None]


def files_of(section: str, files: Files) -> Hashes:
    """Return a section's files as its recipe lists them."""
    own = (source for source in files if source.section == section)
    return {x.label + name: content for x in own for name, content in files[x].items()}


def source_hashes(source: LocalSource, root: Path) -> Hashes:
    """Hash a source's files. If it is absent, recall them from dvc.lock or an earlier run."""
    memory = memory_of(source.path, root)
    if (files := source.find(root)) is not None:
        return hash_files(files, memory)
    locked = lockfile.recipe_hash(lockfile.read_lock(paths.home(root)), source.stage)
    recipe, text = paths.past_recipe(root, locked or ""), root / paths.TEXT / "manifest.json"
    hashes = source.listed(json.loads(recipe.read_bytes())["settings"]) if recipe.exists() else {}
    if not hashes and source.key == "data.source" and text.exists():  # as after `dvc pull`
        manifest = json.loads(text.read_bytes())
        hashes = manifest["files"] if manifest.get("source") == source.path else {}
    if not hashes and memory.exists():
        hashes = read_versioned(memory, VERSION)["files"]
    if not hashes:
        names = NAMES.get(source.key, NAMED_SOURCES if source.key.endswith(".source") else ())
        choices = f" It should be {', '.join(names)}, hf:ORG/NAME or a path." if names else ""
        raise LmkilnError(
            f"{source.key} is {source.path}: no such path in or relative to {paths.home(root)} has "
            f"files, and no result made from it is known.{suggest(source.path, names)}{choices} To "
            f"use another machine's results, bring its {paths.LOCK} and share its remote."
        )
    say(f"{source.path} is not on this machine. Using the results that were made from it.")
    return hashes


def checked_files(stage: str, settings: Sections, root: Path) -> list[Path]:
    """Return the user's files that a stage reads. Raises unless they are as its recipe has them."""
    sections = [x for x, reader in READERS.items() if reader == stage] or ["eval"]
    checked = list[Path]()
    is_reader = stage != "report" and settings.get("files")
    for source in local_sources({x: settings.get(x, {}) for x in sections} if is_reader else {}):
        if (files := source.find(root)) is not None:  # or else the stage says that it is absent
            checked += files.values()
            if hash_files(files, memory_of(source.path, root)) != source.listed(settings):
                raise changed_error(source.path)
    return checked


def memory_of(source: str, root: Path) -> Path:
    """Return the file that caches the hashes of a source's files on this machine."""
    name = hashlib.sha256(source.encode()).hexdigest()[:16]
    return paths.home(root) / paths.SOURCES / f"{name}.json"


def hash_files(files: Mapping[str, Path], memory: Path) -> Hashes:
    """Hash files, reading only those whose ctime changed. No program can set that back."""
    known = {}
    with suppress(LmkilnError):
        known = read_versioned(memory, VERSION)
    hashes, stamps = {}, {}
    for name, path in files.items():
        try:
            status = path.stat()
            stamps[name] = [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
            untouched = known.get("stamps", {}).get(name) == stamps[name]
            hashes[name] = known["files"][name] if untouched else sha256(path)
        except OSError as error:
            raise LmkilnError(f"Cannot read {path}: {error.strerror}.") from None
    write_versioned(memory, VERSION, {"files": hashes, "stamps": stamps})
    return hashes


def changed_error(name: str) -> LmkilnError:
    return LmkilnError(f"{name} changed while it was being read. Run again.")
