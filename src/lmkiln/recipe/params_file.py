"""Reading and rewriting params.yaml. Comments and layout are kept."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap, CommentedSeq

from lmkiln.errors import LmkilnError, suggest
from lmkiln.files import write_text
from lmkiln.recipe.params import WORD_LISTS, Params, require_key, split_words, validate
from lmkiln.workspace import paths
from lmkiln.workspace.yaml_files import dump_yaml, parse_yaml, read_yaml

# They describe no result, so a preset leaves them alone.
MACHINE_SECTIONS = ("hardware", "checkpoint", "logging")


def load_params(root: Path) -> Params:
    return validate(read_yaml(root / paths.PARAMS), str(paths.PARAMS))


def with_values(params: Params, values: Mapping[str, Any]) -> Params:
    """Return the params with other values for some keys of the form SECTION.KEY."""
    content = params.model_dump(exclude_unset=True)
    for key, value in values.items():
        section, leaf = key.split(".")
        content.setdefault(section, {})[leaf] = value
    return validate(content, str(paths.PARAMS))


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse KEY=VALUE. A list of words may be written without its brackets, as A,B."""
    values = {}
    for key, text in _split(assignments):
        value = parse_yaml(text, f"The value of {key}", keep_layout=True)
        is_bare = key in WORD_LISTS and isinstance(value, str | None)
        values[key] = split_words(value or "") if is_bare else value
    return values


def parse_lists(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Parse assignments of the form KEY=A,B into lists."""
    lists: dict[str, list[Any]] = {}
    for key, text in _split(assignments):
        if key in lists or not (values := parse_yaml(f"[{text}]", f"The values of {key}")):
            raise LmkilnError(f"{key} should be given once, with its values, as {key}=A,B.")
        lists[key] = values
    return lists


def _split(assignments: Iterable[str]) -> Iterator[tuple[str, str]]:
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise LmkilnError(f"{assignment!r} should be KEY=VALUE, such as train.lr=0.02.")
        require_key(key)
        yield key, text


def set_params(
    root: Path,
    values: Mapping[str, Any],
    check: Callable[[Params], object] = bool,
    origin: str = str(paths.PARAMS),
    *,
    dry_run: bool = False,
) -> None:
    """Write the values, by dotted key, if the file is valid with all of them; else none.

    An error is blamed on `origin`.
    """
    document = read_yaml(root / paths.PARAMS, keep_layout=True)
    for key, value in values.items():
        *names, leaf = key.split(".")
        section = document
        if names[:2] == ["data", "mix"]:
            section, names = _mix_source(document, names[2]), []
        for name in names:
            if isinstance(section, dict) and section.get(name) in (None, {}):
                section[name] = CommentedMap()
            section = section[name] if isinstance(section, dict) else None
        if isinstance(section, dict):
            _assign(section, leaf, value)
        elif len(names) > 1:  # the rest is refused below
            raise LmkilnError(
                f"{key} cannot be set, since {'.'.join(names)} is no section of keys."
            )
    check(validate(parse_yaml(text := dump_yaml(document), str(paths.PARAMS)), origin))
    if not dry_run:
        write_text((root / paths.PARAMS).resolve(), text)


def _mix_source(document: Any, name: str) -> Any:
    """Return the item of `data.mix` that has that name."""
    mix = data.get("mix") if isinstance(data := document.get("data"), dict) else None
    items = (
        {str(x.get("name")): x for x in mix if isinstance(x, dict)} if isinstance(mix, list) else {}
    )
    if name not in items:
        raise LmkilnError(f"data.mix has no source named {name}.{suggest(name, items)}")
    return items[name]


def _assign(section: dict[str, Any], key: str, value: Any) -> None:
    """Set a key, and keep the comments that ruamel hangs on a block list's last item."""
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


def preset_files(*folders: Path) -> dict[str, Path]:
    """Return the presets of those workspaces by name. A later one's hide an earlier one's."""
    found = (path for folder in folders for path in (folder / paths.PRESETS).glob("*.yaml"))
    return dict(sorted({path.stem: path for path in found}.items()))


def dotted(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return values by dotted key, whether they were given so, or nested as in params.yaml."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and "." not in key:
            flat |= _flatten({key: value})
        elif key in Params.model_fields:
            raise LmkilnError(f"{key} is a section, and should hold keys, as {key}.KEY does.")
        else:
            flat[key] = value
    for key in flat:
        require_key(key)
    return flat


def preset_values(name: str, root: Path, template: Path) -> dict[str, Any]:
    """Return every recipe key at the preset's value or the default, so no earlier edit lingers."""
    if name not in (found := preset_files(template, root)):
        raise LmkilnError(
            f"There is no preset {name}.{suggest(name, found)} "
            f"The presets are: {', '.join(sorted(found))}."
        )
    validate(read_yaml(found[name]), found[name].name)
    defaults = _flatten(read_yaml(template / paths.PARAMS, keep_layout=True))  # as they are spelt
    recipe = {key: defaults[key] for key in recipe_values(Params())}
    return recipe | _flatten(read_yaml(found[name], keep_layout=True))


def recipe_values(params: Params) -> dict[str, Any]:
    sections = params.model_dump(exclude=set(MACHINE_SECTIONS))
    return _flatten(sections | {"data": params.data.as_written()})


def _flatten(sections: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values by dotted key."""
    flat: dict[str, Any] = {}
    for name, section in sections.items():
        for key, value in (section or {}).items():
            nested = isinstance(value, dict) and value
            flat |= _flatten({f"{name}.{key}": value}) if nested else {f"{name}.{key}": value}
    return flat
