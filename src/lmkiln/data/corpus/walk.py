"""Walk a user's folder, leaving out tools' files, what .gitignore lists, and credentials.

A path that the user names is always read. The rules apply to what lies below it.
"""

import codecs
import io
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from lmkiln.data.corpus.layout import COMPRESSIONS, DATA_FORMATS, DOCUMENT_FORMATS, format_of
from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError

KEY_FILE_BYTES = 2**15  # a larger file with a key in it is a corpus, or a manual

_PRIVATE_NAME = re.compile(
    r"""
      id_(rsa|dsa|ecdsa|ed25519)([-_.].*)?
    | .*\.(env|pem|key|ppk|p8|p12|pfx|jks|keystore|kdbx|tfvars|tfstate|kubeconfig)
    | .*\.env\.(local|dev|development|test|staging|prod|production|bak)
    | (.*[-_.])?(credentials?|secrets?)\.(json|ya?ml|toml|ini|cfg|conf|xml|properties)
    | (.*[-_.])?(credentials|accesskeys)\.csv
    | (credentials|passwords?|api[-_]?keys?)\.(txt|csv)
    | (client[-_]secret|service[-_]?account).*\.json
    | credentials | kubeconfig | _?netrc | htpasswd | (token|kaggle)\.json
    """,
    re.VERBOSE,
)
# A PEM header followed by the key or a field. Prose may quote the header alone.
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----(\s|\\[nr]){1,20}([\w+/]{40}|[\w-]{1,20}: )"
)
ANY_NAME = "\x01"  # only a pattern that matches every name matches this
# What lmkiln, DVC and the loggers keep at the top of a workspace.
WORKSPACE_NAMES = (
    *("params.yaml", "dvc.yaml", "dvc.yaml.new", "dvc.lock", "README.md", "stages", "flows"),
    *("presets", "artifacts", "summary", "models", "dvc_plots", "wandb", "__pycache__"),
    *("compare.html", "scaling.json", "scaling.html", "gpu-check.json", "nohup.out"),
)
# A folder that has one of these is a Python environment, or DVC's cache or remote.
TOOL_MARKS = ("pyvenv.cfg", "conda-meta", "lmkiln-storage.json", "files/md5")
MODEL_MARKS = ("model.safetensors", "model.gguf", "tokenizer.bin")  # of an export in a workspace
HIDDEN = "hidden files and folders skipped"
WORKSPACES = "workspaces whose own files were skipped"
TOOLS = "environments and DVC's files skipped"
IGNORED = "files and folders that .gitignore lists skipped"
OUTSIDE = "links to what is outside the folder or left out skipped"
PRIVATE = "private keys and credentials skipped"
_UNCOUNTED = ""  # these come and go with runs, so a count of them would change the result


def is_private(path: Path) -> bool:
    """Return whether a file is a key or credential, which a model would memorize."""
    if not path.is_file():
        return False
    name = Path(path.name.lower())
    if _PRIVATE_NAME.fullmatch(name.stem if name.suffix in COMPRESSIONS else name.name):
        return True
    try:
        is_small = path.stat().st_size <= KEY_FILE_BYTES
        return is_small and bool(_PRIVATE_KEY.search(path.read_bytes()))
    except OSError as error:
        raise LmkilnError(f"Cannot read {path}: {error.strerror}.") from None


if TYPE_CHECKING:
    from dulwich.ignore import Pattern


@dataclass(frozen=True)
class Ignored:
    """The .gitignore files that apply in a folder. Git's other lists differ between clones.

    Without `hides_data`, patterns such as `*` and `*.jsonl` do not count.
    """

    hides_data: bool
    files: tuple[tuple[Path, list["Pattern"]], ...] = ()  # by their folders, the deepest first

    def entering(self, folder: Path, named: Path | None = None) -> Self:
        """Add a folder's .gitignore, without the patterns that hide all of the `named` folder."""
        if not (file := folder / ".gitignore").is_file():
            return self
        patterns = _read_patterns(file)
        if named:
            anything = _relative(named / ANY_NAME, folder)
            patterns = [x for x in patterns if not (x.is_exclude and x.matches(anything, True))]
        if not self.hides_data:
            patterns = [x for x in patterns if not (x.is_exclude and _hides_a_data_format(str(x)))]
        return replace(self, files=((folder, patterns), *self.files))

    def __contains__(self, path: Path) -> bool:
        """The last pattern that matches decides. The path's parents are not checked."""
        for folder, patterns in self.files:
            name, is_folder = _relative(path, folder), path.is_dir() and not path.is_symlink()
            for pattern in reversed(patterns):
                if pattern.matches(name, is_folder):
                    return pattern.is_exclude
        return False


def _read_patterns(file: Path) -> list["Pattern"]:
    from dulwich.ignore import IgnoreFilter, read_ignore_patterns  # a bare GPU node may lack it

    lines = io.BytesIO(file.read_bytes().removeprefix(codecs.BOM_UTF8))
    return IgnoreFilter(read_ignore_patterns(lines), path=str(file)).patterns


def _relative(path: Path, folder: Path) -> bytes:
    return os.fsencode(path.relative_to(folder).as_posix())


def _hides_a_data_format(pattern: str) -> bool:
    name = pattern.rpartition("/")[2]
    is_any = name in ("*", "**", "*.*", *(f"*{suffix}" for suffix in COMPRESSIONS))
    return is_any or (name.startswith("*") and format_of(name) in DATA_FORMATS + DOCUMENT_FORMATS)


@dataclass
class Walk:
    top: Path  # resolved
    hides_data: bool = True  # as in `Ignored`
    follows_links: bool = False  # that lead out of `top`
    is_archive: bool = False  # then the .gitignore files above it do not apply
    tally: Tally = field(default_factory=Tally)
    _ignored: dict[Path, Ignored] = field(default_factory=dict)

    def files(self, found: Collection[Path]) -> Iterator[Path]:
        """Yield the files at or under those paths: `top` itself, or what a glob matched in it."""
        chosen, refused = set(found), set[Path]()
        for path in sorted(chosen):
            steps = self._steps(path)
            if any(folder in chosen or folder in refused for folder in path.parents):
                continue
            if step := next((x for x in steps if self._skips(x, is_matched=True)), None):
                refused.add(step)
            else:
                yield from self._under(path, frozenset())

    def _under(self, path: Path, above: frozenset[str]) -> Iterator[Path]:
        if path.is_file():
            yield path
        elif not path.is_dir():
            raise LmkilnError(
                f"{path} is a broken link, or not an ordinary file. Fix or remove it."
            )
        elif (real := os.path.realpath(path)) not in above:  # a link may lead back up
            if _is_workspace(path):
                self.tally.note(WORKSPACES, self._name(path))
            for child in sorted(path.iterdir()):
                if not self._skips(child):
                    yield from self._under(child, above | {real})

    def _skips(self, path: Path, *, is_matched: bool = False) -> bool:
        reason = self._reason(path, is_matched)
        if reason is None and path.is_symlink() and not _is_tracked(path):
            reason = self._link_reason(path)
        if reason:
            self.tally.note(reason, path.name if reason == HIDDEN else self._name(path))
        return reason is not None

    def _reason(self, path: Path, is_matched: bool = False) -> str | None:
        """Say why a path is left out. A glob matches a hidden name only if it has the dot."""
        name, is_folder = path.name, path.is_dir()
        is_dotted = name.startswith(".") and not is_matched
        if (is_dotted or name in WORKSPACE_NAMES) and _is_workspace(path.parent):
            return _UNCOUNTED
        if is_folder and _has(path, MODEL_MARKS) and any(map(_is_workspace, path.parents)):
            return _UNCOUNTED
        if is_dotted or name.startswith("~$") or name == "__MACOSX":
            return HIDDEN
        if (is_folder and _has(path, TOOL_MARKS)) or path.suffix == ".dvc":
            return TOOLS
        if path in self._ignored_in(path.parent) and not _is_tracked(path):
            return IGNORED
        return PRIVATE if is_private(path) else None

    def _link_reason(self, link: Path) -> str | None:
        """A link within the folder is left out if its target is."""
        target = Path(os.path.realpath(link))
        if is_private(target):
            return PRIVATE
        if self.follows_links or _is_snapshot(link, target):
            return None
        if not target.is_relative_to(self.top):
            return OUTSIDE
        reasons = (self._reason(step) for step in self._steps(target))
        return OUTSIDE if any(reason is not None for reason in reasons) else None

    def _ignored_in(self, folder: Path) -> Ignored:
        if folder not in self._ignored:
            if folder != self.top:
                outer = self._ignored_in(folder.parent)
            else:
                outer = Ignored(self.hides_data)
                for above in () if self.is_archive else _project_folders(folder):
                    outer = outer.entering(above, named=folder)
            self._ignored[folder] = outer.entering(folder)
        return self._ignored[folder]

    def _steps(self, path: Path) -> list[Path]:
        """List the folders between `top` and a path, and then the path."""
        parts = path.relative_to(self.top).parts
        return [self.top.joinpath(*parts[: n + 1]) for n in range(len(parts))]

    def _name(self, path: Path) -> str:
        return path.relative_to(self.top).as_posix()


def _has(folder: Path, names: tuple[str, ...]) -> bool:
    return any((folder / name).exists() for name in names)


def _is_workspace(folder: Path) -> bool:
    return (folder / "dvc.yaml").is_file() and (folder / "stages/recipe.py").is_file()


def _is_tracked(path: Path) -> bool:
    """`dvc add` lists its data in .gitignore, and may leave a link into its cache."""
    return path.with_name(f"{path.name}.dvc").is_file()


def _is_snapshot(link: Path, target: Path) -> bool:
    """Hugging Face's cache keeps each file in `blobs`, and links to it from `snapshots`."""
    return target.parent.name == "blobs" and link.is_relative_to(target.parents[1] / "snapshots")


def _project_folders(folder: Path) -> list[Path]:
    """List the folders above this one, from the top of its repository or workspace, if any."""
    chain = [folder, *folder.parents]
    tops = (n for n, x in enumerate(chain) if (x / ".git").exists() or _is_workspace(x))
    return chain[next(tops, 0) : 0 : -1]
