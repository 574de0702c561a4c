"""Reading and rewriting params.yaml. Comments and layout are kept."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from lmkiln.console import say
from lmkiln.errors import LmkilnError, suggest
from lmkiln.files import write_text
from lmkiln.pipeline import paths
from lmkiln.pipeline.params import KEYS, Params, unknown_key, validate

# They describe no result, so a preset leaves them alone.
MACHINE_SECTIONS = ("hardware", "checkpoint", "logging")


def _yaml(*, keep_layout: bool) -> YAML:
    """YAML 1.2, as DVC reads it. To PyYAML, `1e-4` would be text."""
    yaml = YAML(typ="rt" if keep_layout else "safe", pure=True)
    yaml.width, yaml.preserve_quotes = 1000, True
    return yaml


def _parse(text: str | bytes, origin: str, *, keep_layout: bool = False) -> Any:
    try:
        return _yaml(keep_layout=keep_layout).load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise LmkilnError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except (YAMLError, ValueError, RecursionError) as error:
        reason = str(error).partition("\n")[0]
        raise LmkilnError(f"{origin}: not valid YAML in UTF-8: {reason}.") from None


def read_yaml(path: Path, *, keep_layout: bool = False) -> Any:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise LmkilnError(f"Cannot read {path}: {error.strerror}.") from None
    try:  # JSON's rule for marks and UTF-16 is YAML's too
        text = raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:  # DVC would fail on it too
        line = raw.count(b"\n", 0, error.start) + 1
        raise LmkilnError(f"{path.name}, line {line}: not UTF-8. Save it as UTF-8.") from None
    content = _parse(text, path.name, keep_layout=keep_layout)
    return {} if content is None else content


def make_utf8(root: Path) -> None:
    """DVC reads params.yaml too, and only as UTF-8. Some Windows editors save UTF-16 or ANSI."""
    path = root / paths.PARAMS
    raw = path.read_bytes() if path.is_file() else b""
    for encoding in (json.detect_encoding(raw), "cp1252"):
        with suppress(UnicodeDecodeError):
            text = raw.decode(encoding)
            if not encoding.startswith("utf-8"):
                write_text(path.resolve(), text)
                say(f"{paths.PARAMS} was in {encoding}, which DVC cannot read. It is now UTF-8.")
            return


def load_params(root: Path) -> Params:
    return validate(read_yaml(root / paths.PARAMS), str(paths.PARAMS))


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    return {
        key: _parse(text, f"The value of {key}", keep_layout=True)
        for key, text in _split(assignments)
    }


def parse_lists(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """KEY=A,B"""
    lists: dict[str, list[Any]] = {}
    for key, text in _split(assignments):
        if key in lists or not (values := _parse(f"[{text}]", f"The values of {key}")):
            raise LmkilnError(f"{key} should be given once, with its values, as {key}=A,B.")
        lists[key] = values
    return lists


def _split(assignments: Iterable[str]) -> Iterator[tuple[str, str]]:
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise LmkilnError(f"{assignment!r} should be KEY=VALUE, such as train.lr=0.02.")
        if key not in KEYS:
            raise LmkilnError(unknown_key(key))
        yield key, text


def set_params(
    root: Path, values: Mapping[str, Any], check: Callable[[Params], object] = bool
) -> None:
    """Write the values, by dotted key, if the file is valid with all of them; else none."""
    document = read_yaml(root / paths.PARAMS, keep_layout=True)
    for key, value in values.items():
        name, leaf = key.split(".")
        if isinstance(document, dict) and document.get(name) is None:
            document[name] = {}
        if isinstance(document, dict) and isinstance(document[name], dict):  # else refused below
            _assign(document[name], leaf, value)
    text = io.StringIO()
    _yaml(keep_layout=True).dump(document, text)
    check(validate(_parse(text.getvalue(), str(paths.PARAMS)), str(paths.PARAMS)))
    write_text((root / paths.PARAMS).resolve(), text.getvalue())


def _assign(section: dict[str, Any], key: str, value: Any) -> None:
    """ruamel hangs the comments that follow a block list on its last item. Move them along."""
    old = section.get(key)
    if old == value and isinstance(old, bool) == isinstance(value, bool):
        return
    if isinstance(value, list) and isinstance(old, CommentedSeq):
        trailing = old.ca.items.get(len(old) - 1)
        trailing = trailing if trailing and trailing[0] else None
        value = CommentedSeq(list(value))
        if old.fa.flow_style() or not old or not value:
            value.fa.set_flow_style()
        if trailing and value:
            value.ca.items[len(value) - 1] = trailing
        elif not value and isinstance(section, CommentedMap):
            note = section.ca.items.get(key, [None] * 4)
            beside = note[2] or (old.ca.comment or [None])[0]
            if beside and trailing:
                beside.value = beside.value.rstrip("\n") + trailing[0].value
            section.ca.items[key] = [None, None, beside or (trailing and trailing[0]), None]
    section[key] = value


def preset_values(name: str, root: Path, template: Path) -> dict[str, Any]:
    """Every recipe key: the preset's value or the default, so that no earlier edit lingers."""
    found = {
        path.stem: path
        for folder in (template, root)
        for path in (folder / paths.PRESETS).glob("*.yaml")
    }
    if name not in found:
        raise LmkilnError(
            f"There is no preset {name}.{suggest(name, found)} "
            f"The presets are: {', '.join(sorted(found))}."
        )
    validate(read_yaml(found[name]), found[name].name)
    defaults = _flatten(read_yaml(template / paths.PRESETS / "demo.yaml", keep_layout=True))
    return recipe_values(Params()) | defaults | _flatten(read_yaml(found[name], keep_layout=True))


def recipe_values(params: Params) -> dict[str, Any]:
    return _flatten(params.model_dump(exclude=set(MACHINE_SECTIONS)))


def _flatten(sections: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"{name}.{key}": value
        for name, section in sections.items()
        for key, value in (section or {}).items()
    }
