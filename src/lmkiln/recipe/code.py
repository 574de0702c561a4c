"""The code in a stage's recipe: every module that it imports and that lmkiln did not ship.

Those are the user's own modules, and any of lmkiln's that the user has edited. Paths in dvc.yaml
could not name them, since an installed library is not in the workspace. shipped.json has the hash
of each module as lmkiln ships it, and `make hashes` runs this module to rewrite that.
"""

import json
import os
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path
from typing import Any

import lmkiln
from lmkiln.config import TUNING_STAGES, is_plugin
from lmkiln.errors import LmkilnError, suggest
from lmkiln.files import write_text
from lmkiln.plugins.plugin import Plugin, module_of
from lmkiln.plugins.syntax import read_source
from lmkiln.stage import origins
from lmkiln.workspace import paths

LIBRARY = Path(lmkiln.__file__).parent.parent
SHIPPED = Path(__file__).with_name("shipped.json")

# Code that moves results about or shows them, and has no say in what they are.
PLUMBING = (
    *("api", "cli", "scheduling", "experiments", "runner", "migrations", "storage", "recipe"),
    *("pipeline.jobs", "pipeline.recipes", "pipeline.stage", "workspace", "checkpoint", "plugins"),
    *("stage", "console", "drive", "errors", "files", "processes"),
)
PLANNING = ("hardware", "tuning")  # only the plan depends on this code
# In other processes, so no import shows it.
STARTED = {stage: ["lmkiln.training.loop"] for stage in ("train", *TUNING_STAGES)}
PLUGIN_KEYS = (
    *(("model", "arch"), ("train", "optimizer"), ("train", "loss"), ("grpo", "reward")),
    *(("data", "source"), ("data", "filter")),
)


@dataclass(frozen=True)
class Module:
    dotted: str
    name: str  # its path within the workspace or the library, as stages/train.py
    path: Path
    hash: str


def code_hashes(stage: str, root: Path, plugins: Iterable[str] = ()) -> dict[str, str]:
    """Return the `code` of a stage's recipe."""
    modules = sorted(stage_modules(stage, root, plugins), key=lambda module: module.name)
    return {x.name: x.hash for x in modules if x.hash not in _shipped().get(x.name, ())}


def has_users_modules(code: Iterable[str]) -> bool:
    return any(not name.startswith("lmkiln/") for name in code)


def changed_modules(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted({name for name, _ in old.items() ^ new.items()})


def stage_modules(stage: str, root: Path, plugins: Iterable[str] = ()) -> Iterator[Module]:
    """Yield each module of the workspace or the library that can affect a stage's result."""
    if _find(main := f"stages.{stage}", [root], {}):
        work = [main, f"lmkiln.pipeline.{stage}", *STARTED.get(stage, ()), *map(module_of, plugins)]
        for module in _imported(work, root):
            if stage == "tune" or not _is_within(module.dotted, PLANNING):
                yield module


def plugin_names(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return each FILE.py:NAME in the settings, and the key that has it."""
    values = {f"{x}.{key}": settings.get(x, {}).get(key) for x, key in PLUGIN_KEYS}
    for item in settings.get("data", {}).get("mix", []):
        values[f"data.mix.{item['name']}.source"] = item["source"]
    return {value: key for key, value in values.items() if is_plugin(value)}


def read_plugins(settings: Mapping[str, Any], root: Path) -> dict[str, Plugin]:
    """Read the plugins that the settings name from the workspace, by FILE.py:NAME."""
    plugins = {}
    for entry, key in plugin_names(settings).items():
        files = {
            _file_name(module.dotted, module.path): module.path.read_bytes()
            for module in _imported([module_of(entry)], root)
            if not module.name.startswith("lmkiln/")
        }
        if (file := entry.partition(":")[0]) not in files:
            hint = suggest(file, (path.name for path in root.glob("*.py")))
            raise LmkilnError(f"{key} is {entry}, and the workspace has no module {file}.{hint}")
        files = dict(sorted(files.items()))
        plugins[entry] = Plugin(entry=entry, files=files, custom=settings.get("custom", {}))
    return plugins


def _file_name(module: str, path: Path) -> str:
    """Name a file as it is imported: a package under src/ is stored without that folder."""
    return module.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")


def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(tuple(f"lmkiln.{package}." for package in packages))


def _imported(modules: Iterable[str], root: Path) -> Iterator[Module]:
    """Yield the modules, and all that they import from the workspace or the library."""
    folders = _import_folders(root)
    pending, seen, finders = list(modules), {""}, dict[Path, FileFinder]()
    while pending:
        if (module := pending.pop()) in seen or _is_within(module, PLUMBING):
            continue
        seen.add(module)
        parent, in_library = module.rpartition(".")[0], module.partition(".")[0] == "lmkiln"
        pending.append(parent)  # importing a module runs its packages' __init__.py
        if path := _find(module, [LIBRARY] if in_library else folders, finders):
            name = path.relative_to(LIBRARY if in_library else folders[0]).as_posix()
            package = module if path.name == "__init__.py" else parent
            source = read_source(path.read_bytes(), name, package)
            pending += source.imports if in_library else _forwarded(source.imports)
            yield Module(module, name, path, source.hash)


def _forwarded(imports: tuple[str, ...]) -> list[str]:
    """Add the modules behind the names of `lmkiln.stage`."""
    used = [name for name in origins() if f"lmkiln.stage.{name}" in imports]
    used = used or (list(origins()) if "lmkiln.stage" in imports else [])
    return [*imports, *(origins()[name][0] for name in used)]


def _import_folders(root: Path) -> list[Path]:
    """List the workspace, then its folders on Python's starting path, such as a `src/`.

    sys.path will not do: a stage may add to it, and then disagree with the `recipe` stage.
    """
    home, root = paths.home(root), root.resolve()
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    for packages in site.getsitepackages():
        for file in sorted(Path(packages).glob("*.pth")):
            entries += filter(os.path.isabs, os.fsdecode(file.read_bytes()).splitlines())
    on_path = ((home / entry).resolve() for entry in entries if entry)
    return [root, *(root / path.relative_to(home) for path in on_path if _is_own(path, home))]


def _is_own(path: Path, home: Path) -> bool:
    """Return whether a path is in the workspace, outside its environments and hidden folders."""
    if not path.is_relative_to(home):
        return False
    parts = path.relative_to(home).parts
    pythons = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
    return not (
        any(part.startswith(".") or part in ("site-packages", "dist-packages") for part in parts)
        or any(path.is_relative_to(python / "lib") for python in pythons)
    )


def _find(module: str, folders: list[Path], finders: dict[Path, FileFinder]) -> Path | None:
    """Locate a module's file without running it. Python's finder minds letter case on any disk."""
    parent = module.rpartition(".")[0]
    for folder in folders:
        folder = folder.joinpath(*parent.split("."))
        if folder not in finders:
            finders[folder] = FileFinder(str(folder), (SourceFileLoader, [".py"]))
        if (spec := finders[folder].find_spec(module)) and spec.origin:
            return Path(spec.origin)
    return None


@cache
def _shipped() -> dict[str, list[str]]:
    return dict(json.loads(SHIPPED.read_bytes()))


def shipped_listing(checkout: Path) -> str:
    """Return shipped.json as it should be for a checkout of lmkiln.

    A stage module keeps its earlier hashes, since workspaces may hold those versions.
    """
    hashes = {name: known for name, known in _shipped().items() if name.startswith("stages/")}
    for top, package in ((LIBRARY, "lmkiln"), (checkout, "stages")):
        for path in (top / package).rglob("*.py"):
            name = path.relative_to(top).as_posix()
            if not _is_within(name.removesuffix(".py").replace("/", "."), PLUMBING):
                now = read_source(path.read_bytes(), name).hash
                hashes[name] = sorted({*hashes.get(name, ()), now})
    lines = (f'  "{name}": {json.dumps(hashes[name])}' for name in sorted(hashes))
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    write_text(SHIPPED, shipped_listing(LIBRARY.parent))
