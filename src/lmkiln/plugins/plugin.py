"""A plugin: a function or class of the user's, with the source files that it needs.

It is a plain value, so a job can hand it to every rank and a model's folder can store it. Edits
in the workspace cannot reach a run that has begun.
"""

import hashlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pydantic import ConfigDict

from lmkiln.config import Config, PluginName
from lmkiln.errors import LmkilnError, suggest
from lmkiln.files import digest, write_bytes
from lmkiln.plugins.syntax import read_source
from lmkiln.plugins.watch import code_folder, watch


def module_of(entry: str) -> str:
    """Return the module of FILE.py:NAME, as lab.model for lab/model.py:Net."""
    return entry.partition(".py:")[0].replace("/", ".")


class Plugin(Config):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    entry: PluginName
    files: dict[str, bytes]  # the entry's file and the user's modules that it imports
    custom: dict[str, Any] = {}  # the `custom` section of params.yaml

    @property
    def digest(self) -> str:
        """The hash of the files' syntax trees."""
        return digest({name: read_source(text, name).digest for name, text in self.files.items()})

    def config(self, values: Mapping[str, Any]) -> SimpleNamespace:
        """Return the `config` that the user's code is given."""
        return SimpleNamespace(**values, custom=deepcopy(self.custom))

    def write(self, folder: Path) -> None:
        for name, text in self.files.items():
            if not (path := folder / name).is_file() or path.read_bytes() != text:
                write_bytes(path, text)

    def load(self) -> Callable[..., Any]:
        """Import the files from a copy in the cache, and return what the entry names.

        They are real files because Triton and the compiler read a function's source.
        """
        watch()
        content = repr(sorted(self.files.items())).encode()
        self.write(folder := code_folder() / hashlib.sha256(content).hexdigest()[:16])
        if sys.path[0] != str(folder):
            sys.path[:] = [str(folder), *(p for p in sys.path if Path(p).parent != folder.parent)]
            tops = {Path(name).parts[0].removesuffix(".py") for name in self.files}
            for module in [module for module in sys.modules if module.partition(".")[0] in tops]:
                del sys.modules[module]  # another plugin's, or another version of this one's
            invalidate_caches()
        names, (file, name) = vars(import_module(module_of(self.entry))), self.entry.split(":")
        if not callable(found := names.get(name)):
            others = (other for other, value in names.items() if callable(value))
            raise LmkilnError(f"{file} has no function or class {name}.{suggest(name, others)}")
        return found  # type: ignore[no-any-return]


def require_plugin(key: str, entry: str, plugin: Plugin | None) -> Plugin:
    """Refuse to go on without an entry's code, which a user's own stage may have left out."""
    if plugin is None:
        raise LmkilnError(f"{key} is {entry}. The stage must pass `recipe.plugins()` to run it.")
    return plugin


def describe_error(error: BaseException) -> str | None:
    """Describe an error by the plugin lines that led to it. Returns None if none did."""
    frames = [
        (Path(*path.relative_to(code_folder()).parts[1:]), frame)
        for frame in traceback.extract_tb(error.__traceback__)
        if (path := Path(frame.filename)).is_relative_to(code_folder())
    ]
    if not frames:
        return None
    file, last = frames[-1]
    calls = (f"  {name}, line {f.lineno}, in {f.name}: {f.line}" for name, f in frames[-8:])
    return "\n".join([f"{file}, line {last.lineno}: {type(error).__name__}: {error}", *calls])


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Raise an error in a plugin as an LmkilnError that names the user's file and line."""
    try:
        yield
    except LmkilnError:
        raise
    except Exception as error:
        if description := describe_error(error):
            raise LmkilnError(description) from None
        raise
