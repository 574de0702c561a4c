"""Read YAML as DVC does, with errors that name the file and line."""

import codecs
import io
import math
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import CollectionNode, MappingNode, Node

from lmkiln.console import say
from lmkiln.errors import LmkilnError
from lmkiln.files import detect_encoding, write_text
from lmkiln.workspace import paths

ALIASED_VALUES = 10_000  # a few lines of nested aliases can stand for billions


def yaml_of(*, keep_layout: bool) -> YAML:
    """Return a parser of YAML 1.2, as DVC reads it. To PyYAML, `1e-4` would be text."""
    yaml = YAML(typ="rt" if keep_layout else "safe", pure=True)
    yaml.width, yaml.preserve_quotes = 1000, True
    return yaml


def dump_yaml(document: Any) -> str:
    yaml_of(keep_layout=True).dump(document, text := io.StringIO())
    return text.getvalue()


def parse_yaml(text: str | bytes, origin: str, *, keep_layout: bool = False) -> Any:
    try:
        has_aliases = "*" in text if isinstance(text, str) else b"*" in text
        nodes = yaml_of(keep_layout=False).compose(text) if has_aliases else None
        if _size(nodes, {}) > len(text) + ALIASED_VALUES:
            raise LmkilnError(f"{origin}: its aliases repeat too much. Write the values out.")
        return yaml_of(keep_layout=keep_layout).load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise LmkilnError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except (YAMLError, ValueError, RecursionError) as error:
        reason = str(error).partition("\n")[0]
        raise LmkilnError(f"{origin}: not valid YAML in UTF-8: {reason}.") from None


def _size(node: Node | None, known: dict[int, float]) -> float:
    """Count the values that a node holds once its aliases are expanded."""
    if not isinstance(node, CollectionNode):
        return 1
    if id(node) not in known:
        known[id(node)] = math.inf  # if it holds itself
        children = chain(*node.value) if isinstance(node, MappingNode) else node.value
        known[id(node)] = 1 + sum(_size(child, known) for child in children)
    return known[id(node)]


def read_yaml(path: Path, *, keep_layout: bool = False) -> Any:
    try:
        encoding = detect_encoding(raw := path.read_bytes()) or "utf-8"
        text = io.TextIOWrapper(io.BytesIO(raw), encoding).read()  # it mends line ends
    except OSError as error:
        raise LmkilnError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise LmkilnError(f"{path.name}, line {line}: not valid YAML in UTF-8.") from None
    content = parse_yaml(text, path.name, keep_layout=keep_layout)
    return {} if content is None else content


def make_utf8(root: Path) -> None:
    """Rewrite params.yaml in UTF-8 if it is in another encoding. DVC reads only UTF-8."""
    path = root / paths.PARAMS
    raw = path.read_bytes() if path.is_file() else b""
    encoding = detect_encoding(raw) or "utf-8"
    with suppress(UnicodeDecodeError):  # reading it will say so
        if raw.decode(encoding).encode() != raw.removeprefix(codecs.BOM_UTF8):
            write_text(path.resolve(), raw.decode(encoding))
            say(f"{paths.PARAMS} was in {encoding}, which DVC cannot read. It is now UTF-8.")
