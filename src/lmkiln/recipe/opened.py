"""The files that the user's code opens in a stage, as a part of that stage's recipe.

They are known only once it has run. So the stage adds them to its recipe file as it ends, just
before DVC records that file's hash. It also leaves their list in `.lmkiln/opened/`, under the hash
of the recipe without them, from which the next `recipe` stage writes the same text.
"""

import glob
import json
import os
import sys
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from lmkiln.errors import LmkilnError
from lmkiln.files import digest, read_versioned, text_md5, to_json, write_text, write_versioned
from lmkiln.plugins import watch
from lmkiln.recipe.code import has_users_modules, stage_modules
from lmkiln.recipe.sources import Hashes, changed_error, hash_files, memory_of
from lmkiln.workspace import paths
from lmkiln.workspace.dvc_internals import read_stages
from lmkiln.workspace.paths import recipe_path
from lmkiln.workspace.template import template_folder
from lmkiln.workspace.yaml_files import read_yaml

VERSION = 1
FETCHED = "fetched"  # the folder of the lists that other machines made
ABSENT = "absent"
# What a run adds to the workspace, and so must not count in a listing of it.
GROWN = (*watch.OUTPUTS, "models", str(paths.COMPARISON), "dvc_plots")


@cache
def watch_stage() -> None:
    """Begin to notice what the user's code opens, if this process is a stage."""
    modules = (word.partition(".")[2] for word in sys.orig_argv if word.startswith("stages."))
    if (stage := next(modules, "recipe")) == "recipe":
        return
    with suppress(OSError, ValueError, KeyError):  # then the stage itself says what is wrong
        recipe = recipe_path(stage).read_bytes()
        log = f"{_base_hash(recipe)}-{uuid.uuid4().hex[:8]}.log"
        os.environ[watch.LOG_VARIABLE] = str(paths.home() / paths.OPENED / log)
        if has_users_modules(json.loads(recipe)["code"]):
            watch.watch()


def with_opened(stage: str, text: str, root: Path) -> str:
    """Add to a recipe the files that were opened when it last ran, as they are now."""
    folder, pattern = paths.home(root) / paths.OPENED, f"{text_md5(text)}-*"
    own, fetched = (_lists(place.glob(f"{pattern}.json")) for place in (folder, folder / FETCHED))
    names = {name for files in (*own, *fetched) for name in files}
    for log in folder.glob(f"{pattern}.log"):  # of a run that did not finish
        names |= _noticed(stage, log, root).keys()
    now = _hashes(names, root)
    # As with data, a machine that lacks a file may use the results that another made from it.
    held = [files for files in own if files.items() <= now.items()]
    held += [x for x in fetched if all(now[name] in (x[name], ABSENT) for name in x)]
    return _adding(text, max(held, key=len, default=now))


def list_of(recipe: bytes, root: Path) -> Path | None:
    """Return this machine's list of the opened files in a recipe, if it has one."""
    files = json.loads(recipe).get("opened")
    path = _list_path(recipe, files, root) if files else None
    return path if path and path.exists() else None


def added_deps_text(root: Path) -> str:
    """List the `deps` that the user has added to dvc.yaml, for stages that cannot import DVC."""
    template, added = template_folder() / paths.GRAPH, dict[str, list[str]]()
    if template.exists() and (root / paths.GRAPH).read_bytes() == template.read_bytes():
        return to_json(added)
    stages = read_yaml(template)["stages"] if template.exists() else {}
    given = {name: own.get("deps", []) for name, own in stages.items()}
    for name, stage in read_stages(root).items():
        outputs = (dep for dep in stage.deps if Path(dep).is_relative_to(paths.ARTIFACTS))
        usual = {*given.get(name, outputs), str(paths.PARAMS)}
        if own := sorted({*stage.deps, *stage.params_files} - usual):
            added[name] = own
    return to_json(added)


def added_files(stage: str) -> dict[str, Path]:
    """Return the files that the user has added to the running stage's `deps` in dvc.yaml."""
    added = json.loads(paths.ADDED_DEPS.read_bytes()) if paths.ADDED_DEPS.exists() else {}
    tops = map(Path, added.get(os.environ.get("DVC_STAGE", stage).rpartition(":")[2], []))
    found = (path for top in tops for path in (top, *sorted(top.rglob("*"))))
    return {x.as_posix(): x for x in found if x.is_file() and "__pycache__" not in x.parts}


def dependencies(stage: str, opened: Iterable[str]) -> Hashes:
    """Hash a running stage's added `deps`, what it has opened so far, and those other files."""
    return _hashes({*added_files(stage), *_noticed(stage, _present_log()), *opened}, Path())


def inherit(stage: str) -> None:
    """Count the files that an earlier stage opened as opened by this one too."""
    if watch.LOG_VARIABLE in os.environ and recipe_path(stage).exists():
        for name in json.loads(recipe_path(stage).read_bytes()).get("opened", {}):
            watch.note(name, None if name.endswith(watch.LISTED) else watch.stamp(Path(name)))


def enter_in_recipe(stage: str) -> None:
    """Add what the finished stage has opened to its recipe. Raises if any of it has changed."""
    recipe, noticed = recipe_path(stage).read_bytes(), _noticed(stage, _present_log())
    names = {*noticed, *json.loads(recipe).get("opened", {})} - added_files(stage).keys()
    files = _hashes(names, Path())
    for name, stamp in noticed.items():
        if stamp not in (None, watch.stamp(Path(name))):
            raise changed_error(name)
    if files:
        write_versioned(_list_path(recipe, files, Path()), VERSION, {"files": files})
        write_text(recipe_path(stage), text := _adding(recipe, files))
        write_text(paths.past_recipe(Path(), text_md5(text)), text)
    if _present_log().is_file():
        _present_log().unlink()


def _noticed(stage: str, log: Path, root: Path = Path()) -> dict[str, watch.Stamp]:
    """Return the files in a log, without the modules that the recipe's `code` covers."""
    if not (noticed := watch.read_log(log)):
        return {}
    covered = {module.name for module in stage_modules(stage, root)}
    return {name: noticed[name] for name in noticed.keys() - covered}


def _present_log() -> Path:
    return Path(os.environ.get(watch.LOG_VARIABLE, ""))


def _lists(files: Iterable[Path]) -> list[Hashes]:
    found = []
    for path in sorted(files):
        with suppress(LmkilnError, KeyError):  # without it, the stage runs again
            found.append(read_versioned(path, VERSION)["files"])
    return found


def _hashes(names: Iterable[str], root: Path) -> Hashes:
    names = sorted(names)
    files = {name: root / name for name in names if (root / name).is_file()}
    hashes = hash_files(files, memory_of(digest(names), root)) if files else {}
    globs = {name: _matches(name, root) for name in names if name.endswith(watch.LISTED)}
    hashes |= {name: digest(matches) for name, matches in globs.items() if matches}
    return {name: hashes.get(name, ABSENT) for name in names}


def _matches(name: str, root: Path) -> list[str]:
    found = glob.glob(name.removesuffix(watch.LISTED), root_dir=root, recursive=True)  # noqa: PTH207
    return sorted(x for x in found if x.partition("/")[0] not in GROWN and "__pycache__" not in x)


def _adding(recipe: str | bytes, files: Hashes) -> str:
    content = {key: value for key, value in json.loads(recipe).items() if key != "opened"}
    return to_json(content | ({"opened": dict(sorted(files.items()))} if files else {}))


def _base_hash(recipe: bytes) -> str:
    return text_md5(_adding(recipe, {}))


def _list_path(recipe: bytes, files: Hashes, root: Path) -> Path:
    return paths.home(root) / paths.OPENED / f"{_base_hash(recipe)}-{digest(files)[:16]}.json"
