"""The modules that a stage imports, and which of them are the user's work and not lmkiln's.

Paths in dvc.yaml could not name them: an installed library is not in the workspace.
"""

import os
import site
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path

import lmkiln
from lmkiln.plugins.plugin import module_of
from lmkiln.plugins.syntax import read_source
from lmkiln.stage import modules_by_name
from lmkiln.workspace import paths

LIBRARY = Path(lmkiln.__file__).parent.parent

# Code that moves results about or shows them, and has no say in what they are.
PLUMBING = (
    "lmkiln.api",
    "lmkiln.pipeline",
    "lmkiln.runner",
    "lmkiln.storage",
    "lmkiln.recipe",
    "lmkiln.workspace",
    "lmkiln.experiments",
    "lmkiln.plugins",
    "lmkiln.stage",
    "lmkiln.console",
    "lmkiln.errors",
    "lmkiln.files",
    "lmkiln.processes",
    "lmkiln.checkpoint",
)
# Code that decides how to compute. Only the plan depends on it.
PLANNING = ("lmkiln.hardware", "lmkiln.tuning")
# Code that a stage reaches only through plumbing.
STARTED = {"train": ("lmkiln.training.loop",), "tune": ("lmkiln.tuning.tune",)}


@dataclass(frozen=True)
class Module:
    dotted: str
    name: str  # its path within the workspace or the library, as stages/train.py
    path: Path
    hash: str


def is_within(module: str, packages: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


def is_plumbing(module: str) -> bool:
    return is_within(module, PLUMBING)


def stage_modules(stage: str, root: Path, plugins: Iterable[str] = ()) -> Iterator[Module]:
    """Yield each module of the workspace or the library that can affect a stage's result."""
    if _find(main := f"stages.{stage}", [root], {}):
        for module in imported([main, *STARTED.get(stage, ()), *map(module_of, plugins)], root):
            if stage == "tune" or not is_within(module.dotted, PLANNING):
                yield module


def imported(modules: Iterable[str], root: Path) -> Iterator[Module]:
    """Yield the modules, and all that they import from the workspace or the library."""
    folders = _import_folders(root)
    pending, seen, finders = list(modules), {""}, dict[Path, FileFinder]()
    while pending:
        if (module := pending.pop()) in seen or is_plumbing(module):
            continue
        seen.add(module)
        parent, in_library = module.rpartition(".")[0], is_within(module, ("lmkiln",))
        pending.append(parent)  # importing a module runs its packages' __init__.py
        if path := _find(module, [LIBRARY] if in_library else folders, finders):
            name = path.relative_to(LIBRARY if in_library else folders[0]).as_posix()
            package = module if path.name == "__init__.py" else parent
            source = read_source(path.read_bytes(), name, package)
            pending += source.imports if in_library else _forwarded(source.imports)
            yield Module(module, name, path, source.hash)


def _forwarded(imports: tuple[str, ...]) -> list[str]:
    """Add the modules behind `lmkiln.stage`."""
    surface = modules_by_name()
    used = [name for name in surface if f"lmkiln.stage.{name}" in imports]
    used = used or (list(surface) if "lmkiln.stage" in imports else [])
    return [*imports, *(surface[name] for name in used)]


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
