"""The .gitignore files that apply within a folder.

Only those files count. Git's other lists are not cloned, so they would differ between machines.
"""

import codecs
import io
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from lmkiln.data.corpus.layout import COMPRESSIONS, DATA_FORMATS, format_of

if TYPE_CHECKING:
    from dulwich.ignore import Pattern

ANY_NAME = "\x01"  # only a pattern that takes every name matches it


@dataclass(frozen=True)
class Ignored:
    """Without `hides_data`, patterns such as `*` and `*.jsonl` are passed over."""

    hides_data: bool
    files: tuple[tuple[Path, list["Pattern"]], ...] = ()  # by their folders, the deepest first

    def entering(self, folder: Path, named: Path | None = None) -> Self:
        """Add a folder's own file, without the patterns that take all of a `named` one below."""
        if not (file := folder / ".gitignore").is_file():
            return self
        patterns = _read(file)
        if named:
            anything = _relative(named / ANY_NAME, folder)
            patterns = [x for x in patterns if not (x.is_exclude and x.matches(anything, True))]
        if not self.hides_data:
            patterns = [x for x in patterns if not (x.is_exclude and _takes_a_kind_of_data(str(x)))]
        return replace(self, files=((folder, patterns), *self.files))

    def __contains__(self, path: Path) -> bool:
        """The last pattern that matches decides. The folders above the path are not asked about."""
        for folder, patterns in self.files:
            name, is_folder = _relative(path, folder), path.is_dir() and not path.is_symlink()
            for pattern in reversed(patterns):
                if pattern.matches(name, is_folder):
                    return pattern.is_exclude
        return False


def _read(file: Path) -> list["Pattern"]:
    from dulwich.ignore import IgnoreFilter, read_ignore_patterns  # a bare GPU node may lack it

    lines = io.BytesIO(file.read_bytes().removeprefix(codecs.BOM_UTF8))
    return IgnoreFilter(read_ignore_patterns(lines), path=str(file)).patterns


def _relative(path: Path, folder: Path) -> bytes:
    return os.fsencode(path.relative_to(folder).as_posix())


def _takes_a_kind_of_data(pattern: str) -> bool:
    name = pattern.rpartition("/")[2]
    is_any = name in ("*", "**", "*.*", *(f"*{suffix}" for suffix in COMPRESSIONS))
    return is_any or (name.startswith("*") and format_of(name) in DATA_FORMATS)
