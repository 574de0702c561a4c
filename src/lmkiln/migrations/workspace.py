"""Upgrade a workspace of an earlier release. Every step is atomic, and is safe to repeat."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ruamel.yaml.comments import CommentedMap

from lmkiln.config import parse_count
from lmkiln.files import text_md5, write_bytes, write_text
from lmkiln.migrations.recipes import (
    FITTED_ROTARY,
    OLD_DEFAULTS,
    SINCE_BOTH,
    UNUSED_CONTENT,
    UNUSED_FILES,
    UNUSED_RECIPE,
    WITHOUT_BASE,
    Settings,
    unused_output,
)
from lmkiln.migrations.results import fault_of, with_inputs
from lmkiln.model.config import ModelConfig
from lmkiln.workspace import lockfile, paths, template
from lmkiln.workspace.dvc_internals import cache_folder, object_path, read_stages
from lmkiln.workspace.yaml_files import dump_yaml, make_utf8, parse_yaml


def is_released(stamp: bytes) -> bool:
    """Return whether a stamp is that of an earlier release."""
    try:
        return bool(json.loads(stamp)["version"] < template.VERSION)
    except (ValueError, KeyError, TypeError):  # reading it will say what is wrong
        return False


def upgrade_files(root: Path) -> bool:
    """Bring a workspace's files up to this lmkiln. Returns whether they were an earlier release's.

    The stamp is written last, so an upgrade that is interrupted starts again.
    """
    make_utf8(root)
    stamp = root / paths.STAMP
    if is_old := stamp.exists() and is_released(stamp.read_bytes()):
        presets = (file.relative_to(root) for file in (root / paths.PRESETS).glob("*.yaml"))
        for name in (paths.PARAMS, *(x for x in presets if template.is_edited(root, str(x)))):
            _write_old_defaults(root, name)
    template.update_files(root)
    if is_old and template.given_hashes(root):
        template.write_stamp(root)
    elif is_old:  # a checkout needs none
        stamp.unlink()
    return is_old


def _write_old_defaults(root: Path, name: Path) -> None:
    before, copy = (root / name).read_bytes(), paths.BEFORE_UPGRADE / name
    if (after := with_old_defaults(before, str(name))) != before:
        write_bytes(root / copy, before)
        write_bytes((root / name).resolve(), after)
        said = f"{name} now states the keys whose defaults have changed, with their old values."
        print(f"{said} It was as in {copy}.", file=sys.stderr)


def with_old_defaults(text: bytes, name: str) -> bytes:
    """Add to an earlier release's params.yaml the keys whose defaults have changed."""
    document = parse_yaml(text, name, keep_layout=True) or CommentedMap()
    if not isinstance(document, dict):  # validation will say so
        return text
    model, is_changed = document.get("model"), False
    has_init = isinstance(model, dict) and model.get("init", "scratch") != "scratch"
    for section, defaults in OLD_DEFAULTS.items():
        if section == "model" and has_init:  # stated keys would have to match the starting model
            continue
        if document.get(section) is None:
            document[section] = CommentedMap()
        keys = document[section]
        if section == "model" and isinstance(keys, dict):
            defaults = defaults | _old_start(keys)
        for key in reversed([x for x in defaults if isinstance(keys, dict) and x not in keys]):
            keys.insert(0, key, defaults[key])  # the last key holds the next section's comments
            is_changed = True
    return dump_yaml(document).encode() if is_changed else text


def _old_start(model: Mapping[str, object]) -> Settings:
    """Return the keys that start a new model as an earlier release did."""
    arch = model.get("arch", OLD_DEFAULTS["model"]["arch"])
    keys: Settings = {"copy_start": False} if arch == "lfm2" else {}
    with suppress(ValueError):  # validation will say so
        if arch in FITTED_ROTARY:
            keys["rotary_base"] = parse_count(model.get("context", ModelConfig().context))
    return keys


def rekey_lock(root: Path, texts: Mapping[str, str]) -> bool:
    """Enter today's recipes in dvc.lock, where it has the same ones as a release wrote them.

    Returns whether that changed anything.
    """
    lock = lockfile.read_lock(root)
    _add_later_stages(root, lock)
    for stage, entry in lock.items():
        if fault_of(stage, entry, texts, root) == "":
            text = texts[paths.recipe_path(stage).stem]
            write_text(paths.past_recipe(root, text_md5(text)), text)
            lock[stage] = with_inputs(entry, {str(paths.recipe_path(stage)): text_md5(text)})
    if is_changed := lock != lockfile.read_lock(root):
        lockfile.write_lock(root, lock)
    return is_changed


def _add_later_stages(root: Path, lock: dict[str, lockfile.Entry]) -> None:
    """Give a release's lock the stages that it lacked, as having had nothing to do."""
    is_first = "tokenizer" in lock and "clean" not in lock
    readers = [
        x
        for x in WITHOUT_BASE
        if x in lock and str(paths.BASE) not in lockfile.hashes(lock[x], "deps")
    ]
    if not (is_first or readers) or not UNUSED_FILES.keys() <= (graph := read_stages(root)).keys():
        return
    cache, unused = cache_folder(root), dict[str, str]()
    write_bytes(cache / object_path(text_md5(UNUSED_CONTENT)), UNUSED_CONTENT)
    added = [stage for stage in (UNUSED_FILES if is_first else SINCE_BOTH) if stage not in lock]
    for stage in added:
        file = UNUSED_FILES[stage]
        output, name, stored = unused_output(stage)
        write_bytes(cache / object_path(name), stored)
        write_bytes(root / file, UNUSED_CONTENT)
        unused[str(output)] = name
        item = {"path": str(output), "hash": "md5", "md5": name, "size": len(UNUSED_CONTENT)}
        outs = [item | ({} if output == file else {"nfiles": 1})]
        lock[stage] = {"cmd": graph[stage].command, "deps": [], "outs": outs}
    made = lockfile.output_hashes(lock)
    for stage in lock.keys() & graph.keys():
        known = unused | {x: made[x] for x in [str(paths.BASE)] if x in made and stage in readers}
        if stage in added:
            known = made | {str(paths.recipe_path(stage)): text_md5(UNUSED_RECIPE)}
        if inputs := {path: known[path] for path in graph[stage].deps if path in known}:
            lock[stage] = with_inputs(lock[stage], inputs)
