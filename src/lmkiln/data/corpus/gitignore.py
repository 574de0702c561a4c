"""The .gitignore files that apply within a folder.

Only those files count. Git's other lists are not cloned, so they would differ between machines.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pathspec import GitIgnoreSpec

from lmkiln.data.corpus.layout import DATA_FORMATS, format_of

ANY_NAME = "\x01"  # only a pattern that takes every file matches it


@dataclass(frozen=True)
class Ignored:
    """Without `hides_data`, patterns such as `*` and `*.jsonl` are passed over."""

    hides_data: bool
    specs: tuple[tuple[Path, GitIgnoreSpec], ...] = ()  # each with its folder; the deepest first

    def entering(self, folder: Path, named: Path | None = None) -> Self:
        """Add a folder's own file, without the patterns that take all of a `named` one below."""
        if not (file := folder / ".gitignore").is_file():
            return self
        lines = list(_valid_lines(file))
        if named:
            probe = (named / ANY_NAME).relative_to(folder)
            lines = [x for x in lines if not GitIgnoreSpec.from_lines([x]).match_file(probe)]
        if not self.hides_data:
            lines = [line for line in lines if not _takes_a_kind_of_data(line)]
        return replace(self, specs=((folder, GitIgnoreSpec.from_lines(lines)), *self.specs))

    def __contains__(self, path: Path) -> bool:
        for folder, spec in self.specs:
            is_folder = path.is_dir() and not path.is_symlink()
            name = path.relative_to(folder).as_posix() + "/" * is_folder
            if (is_ignored := spec.check_file(name).include) is not None:
                return is_ignored
        return False


def _valid_lines(file: Path) -> Iterator[str]:
    for line in file.read_text("utf-8-sig", "surrogateescape").split("\n"):
        with suppress(ValueError):  # git passes over a malformed pattern too
            GitIgnoreSpec.from_lines([line])
            yield line


def _takes_a_kind_of_data(line: str) -> bool:
    name = line.strip().rpartition("/")[2]
    is_kind = name in ("*", "**", "*.*", "*.gz", "*.zst") or format_of(name) in DATA_FORMATS
    return name.startswith("*") and is_kind and not line.startswith("!")
