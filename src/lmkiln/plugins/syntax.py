"""A Python file by its syntax tree: a hash that ignores how it is written, and what it imports."""

import ast
import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import resolve_name
from itertools import groupby
from pathlib import Path

from lmkiln.errors import LmkilnError
from lmkiln.files import cache_folder, write_text

# Fields that follow from the rest, or that only tell how something was written.
IGNORED_FIELDS = ("ctx", "kind", "simple", "type_comment", "type_ignores")
_METHOD = hashlib.sha256(Path(__file__).read_bytes()).digest()


@dataclass(frozen=True)
class Source:
    digest: str
    imports: tuple[str, ...]  # absolute; in `from a import b`, a.b is listed as it may be a module

    @property
    def hash(self) -> str:
        return self.digest[:16]


@cache
def read_source(content: bytes, name: str, package: str = "") -> Source:
    """Hash a file and list its imports. Relative ones start from `package`.

    The result is kept on disk, since every stage asks about a hundred files.
    """
    key = hashlib.sha256(b"\0".join((_METHOD, package.encode(), content))).hexdigest()
    stored = cache_folder() / "syntax" / f"{key}.json"
    with suppress(OSError, ValueError):
        digest, *imports = json.loads(stored.read_bytes())
        return Source(digest, tuple(imports))
    tree = parse(content, name)
    digest = hashlib.sha256(json.dumps(_canonical(tree)).encode()).hexdigest()
    source = Source(digest, tuple(_imports(tree, package)))
    with suppress(OSError):
        write_text(stored, json.dumps([digest, *source.imports]))
    return source


def parse(content: bytes, name: str) -> ast.Module:
    try:
        return ast.parse(content, name)
    except SyntaxError as error:
        raise LmkilnError(f"{name}, line {error.lineno or 1}: {error.msg}.") from None
    except ValueError as error:
        raise LmkilnError(f"{name} is not Python in UTF-8: {error}.") from None


def _canonical(node: object) -> object:
    """Turn a tree into nested lists that are the same on every Python, which `ast.dump` is not.

    Empty fields are left out, since each new Python adds some.
    """
    if isinstance(node, list):
        return [_canonical(item) for item in node if not _does_nothing(item)]
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", *_string_parts(node.values)]
    if isinstance(node, ast.FormattedValue):
        spec = node.format_spec
        parts = spec.values if isinstance(spec, ast.JoinedStr) else [spec] if spec else []
        return [_canonical(node.value), node.conversion, *_string_parts(parts)]
    if not isinstance(node, ast.AST):
        return ascii(node)  # `repr` depends on the version of Unicode
    fields = (
        (name, _canonical(value))
        for name in sorted(node._fields)
        if name not in IGNORED_FIELDS and (value := getattr(node, name, None)) is not None
    )
    return [type(node).__name__, *(field for field in fields if field[1] != [])]


def _does_nothing(node: object) -> bool:
    """Return whether a statement is a docstring, `...` or `pass`."""
    bare_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return bare_constant or isinstance(node, ast.Pass)


def _string_parts(parts: list[ast.expr]) -> Iterator[object]:
    """Join an f-string's neighbouring literals, which each Python's parser splits differently."""
    for literal, group in groupby(parts, lambda part: isinstance(part, ast.Constant)):
        if not literal:
            yield from map(_canonical, group)
        elif text := "".join(map(ast.literal_eval, group)):
            yield text


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                for base in _absolute("." * level + (module or ""), package):
                    yield from (base, *(f"{base}.{alias.name}" for alias in names))
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(module)), *_],
            ):
                yield from _absolute(module, package)


def _absolute(module: str, package: str) -> list[str]:
    try:
        return [resolve_name(module, package)]
    except ImportError:  # beyond the top package; Python reports that if the line ever runs
        return []
