"""Find the user's model, optimizer, sources and filter in a stage's settings, and read them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.config import is_plugin
from lmkiln.errors import LmkilnError, suggest
from lmkiln.plugins.plugin import Plugin, module_of
from lmkiln.recipe.imports import imported, is_within

KEYS = (("model", "arch"), ("train", "optimizer"), ("data", "source"), ("data", "filter"))


def plugin_names(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return each FILE.py:NAME in the settings, and the key that has it."""
    values = {f"{section}.{key}": settings.get(section, {}).get(key) for section, key in KEYS}
    if isinstance(mix := settings.get("data", {}).get("mix"), list):
        values |= {f"data.mix.{item['name']}.source": item["source"] for item in mix}
    return {value: key for key, value in values.items() if is_plugin(value)}


def read_plugins(settings: Mapping[str, Any], root: Path) -> dict[str, Plugin]:
    """Read the plugins that the settings name from the workspace, by FILE.py:NAME."""
    plugins = {}
    for entry, key in plugin_names(settings).items():
        files = {
            _file_name(module.dotted, module.path): module.path.read_bytes()
            for module in imported([module_of(entry)], root)
            if not is_within(module.dotted, ("lmkiln",))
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
