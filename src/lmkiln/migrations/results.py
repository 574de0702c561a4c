"""Find the results and checkpoints that an earlier release stored, here or in shared storage.

They are copied to today's keys when they are first looked for. Shared storage keeps no recipes by
which they could all be translated in advance.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.files import digest, md5, text_md5, write_bytes
from lmkiln.migrations.recipes import (
    OMITTED,
    UNUSED_FILES,
    WITHOUT_BASE,
    released_recipes,
    unused_output,
)
from lmkiln.recipe.params import Params
from lmkiln.recipe.sources import READERS, absent_sources
from lmkiln.storage import results, runs
from lmkiln.storage.objects import Store
from lmkiln.storage.remote import Remote
from lmkiln.workspace import lockfile, paths
from lmkiln.workspace.lockfile import Entry

# Outputs whose formats have newer versions, and which training depends on.
VERSIONED = {
    "download": [paths.TEXT],
    "tokenizer": [paths.TOKENIZER],
    "tokenize": [paths.TRAIN_SHARDS, paths.VAL_SHARDS],
    "conversations": [paths.CONVERSATIONS],
}


def written_recipes(root: Path) -> dict[str, str]:
    return {x.stem: x.read_text("utf-8") for x in (root / paths.RECIPES).glob("[!_]*.json")}


def fault_of(stage: str, entry: Entry, texts: Mapping[str, str], root: Path) -> str | None:
    """Say why an earlier release's result of the present recipe is stale: "" if it is not.

    None means that the entry is no such result.
    """
    name, recorded = paths.recipe_path(stage).stem, lockfile.recipe_hash({stage: entry}, stage)
    for text, fault in released_recipes(name, texts):
        if text_md5(text) == recorded:
            # A machine that lacks the user's files could not make the result again.
            read = {
                x: own for x, own in json.loads(text)["settings"].items() if READERS.get(x) == name
            }
            return "" if fault and absent_sources(read, root) else fault
    return None


def with_inputs(entry: Entry, inputs: Mapping[str, str]) -> Entry:
    """Return an entry with those `deps` added or changed, in the same form on every machine."""
    deps = sorted({**lockfile.hashes(entry, "deps"), **inputs}.items())
    return entry | {"deps": [{"path": path, "hash": "md5", "md5": name} for path, name in deps]}


def find_results(
    root: Path,
    remote: Remote | None,
    stage: str,
    command: str,
    inputs: Mapping[str, str],
    texts: Mapping[str, str],
) -> list[Entry]:
    """List a stage's results for those inputs, from the oldest to the current one."""
    if found := results.results_of(root, stage, key := results.key_of(command, {**inputs}), remote):
        return found
    recipe, unused = paths.recipe_path(stage), {unused_output(x)[1] for x in UNUSED_FILES}
    used = {path: name for path, name in inputs.items() if name not in unused}
    if stage in WITHOUT_BASE:
        used.pop(str(paths.BASE), None)
    present = {path: name for path, name in inputs.items() if Path(path) != paths.WORKLOAD}
    for text, _ in released_recipes(recipe.stem, texts) if str(recipe) in inputs else []:
        old_key = results.key_of(command, used | {str(recipe): text_md5(text)})
        for entry in results.results_of(root, stage, old_key, remote):
            if not fault_of(stage, entry, texts, root):
                results.record(root, stage, with_inputs(entry, present))
    return results.results_of(root, stage, key)


def adopt_checkpoints(run: Path, stage: str, data: list[str], *, has_same_code: bool) -> str:
    """Rename the checkpoints that an earlier release saved for this run. Returns its name for it.

    That release did not know which files the user's code opens. If there are any, its checkpoints
    count as those of other code.
    """
    for text, _ in released_recipes(stage, written_recipes(Path())):
        recipe = json.loads(text)
        former = runs.run_name(recipe["settings"], data, recipe["code"] if has_same_code else None)
        for old in run.parent.glob(f"{former.partition('-')[0]}-*"):
            other = f"{run.name.partition('-')[0]}-{old.name.partition('-')[2]}"
            if not (new := run if old.name == former else run.with_name(other)).exists():
                with runs.locked(old):
                    old.rename(new)
        return former
    return ""


def keep_released_files(stage: str) -> None:
    """If a stage has made an earlier release's output again, put that release's files back.

    They differ only in their format version, and that alone must not make the model stale.
    """
    if stage not in VERSIONED:
        return
    locked, store = lockfile.read_lock(paths.home()).get(stage), Store(root := Path())
    entries, texts = (
        [*filter(None, [locked]), *results.every_result(root, stage)],
        written_recipes(root),
    )
    if all(fault_of(stage, entry, texts, root) is None for entry in entries):
        store.remote = None  # an outage should fail the stage only if the model depends on this
    for output in VERSIONED[stage]:
        files = {x.relative_to(output).as_posix(): x for x in output.rglob("*") if x.is_file()}
        size = sum(file.stat().st_size for file in files.values())
        earlier = (x for entry in entries for x in entry["outs"] if x["path"] == str(output))
        alike = (x for x in earlier if x["nfiles"] == len(files) and abs(x["size"] - size) < 1000)
        found = (_older_versions(store, store.listing(x["md5"]), files) for x in alike)
        for path, content in next(filter(None, found), {}).items():
            write_bytes(path, content)


def _older_versions(
    store: Store, listing: dict[str, str], files: dict[str, Path]
) -> dict[Path, bytes]:
    """Return the files of a listing that differ from these, if they do only in their version."""
    if listing.keys() != files.keys():
        return {}
    manifests = {name for name in files if name.endswith(".json")}
    changed = (name for name in manifests if md5(files[name]) != listing[name])
    older = {files[name]: store.content(listing[name]) or b"{}" for name in changed}
    is_same = older and all(_meaning(x, older[x]) == _meaning(x, x.read_bytes()) for x in older)
    if is_same and all(md5(files[name]) == listing[name] for name in files.keys() - manifests):
        return older
    return {}


def _meaning(file: Path, content: bytes) -> dict[str, Any]:
    """Return what a JSON file says. A mixture's part.json is only a key for finding that part."""
    ignored = ("version", "inputs" if file.name == "part.json" else "")
    return {key: x for key, x in json.loads(content).items() if x and key not in ignored}


def released_subject(params: Params) -> str:
    """Return the hash by which version 1 of scaling.json said what its fit holds for."""
    data = params.data.model_dump(exclude={"tokens", "val_tokens"})
    own, later = params.tokenizer.resolved().model_dump(), ("kind", "chat_tokens")
    tokenizer = {k: x for k, x in own.items() if k not in later or x != OMITTED["tokenizer"][k]}
    model = params.model.model_dump(include={"arch", "context"})
    return digest([data, tokenizer, model, params.train.optimizer])[:16]
