"""The command that would train some groups on more seeds."""

import json
import re
import shlex
from collections.abc import Mapping
from itertools import count, islice
from typing import Any

from lmkiln.experiments.comparison import ENOUGH_SEEDS
from lmkiln.experiments.differences import Group, is_setting, seeds_of
from lmkiln.workspace import paths
from lmkiln.workspace.yaml_files import parse_yaml


def needs_other_files(a: Group, b: Group) -> bool:
    """Return whether two groups differ by an edit of code or data, which no key can undo."""
    one, other = a.runs[0].code, b.runs[0].code
    is_edited = any(one[name] != other[name] for name in one.keys() & other.keys())
    return is_edited or _recipe(a, b) == _recipe(b, a)


def seed_sweep(a: Group, b: Group, seed_key: str, current: Mapping[str, Any]) -> str:
    """Return it for a workspace whose params.yaml has the `current` values.

    Seeds that have been run come first, since their runs are cached.
    """
    used = {run.params.get(seed_key, 0) for group in (a, b) for run in group.runs}
    unused = (seed for seed in count() if seed not in used)
    seeds = sorted([*used, *islice(unused, max(0, ENOUGH_SEEDS - len(used)))])
    pinned = {key: x for key, x in seeds_of(a.runs[0]).items() if key != seed_key}
    first, second = _recipe(a, b) | pinned, _recipe(b, a) | pinned

    def sweep(*recipes: Mapping[str, Any]) -> str:
        axes = {
            key: dict.fromkeys(_spelt(own[key]) for own in recipes if key in own)
            for key in dict.fromkeys(key for own in recipes for key in own)
            if any(key in own and own[key] != current.get(key) for own in recipes)
        } | {seed_key: dict.fromkeys(map(str, seeds))}
        return shlex.join(["lmkiln", "sweep", *(f"{k}={','.join(x)}" for k, x in axes.items())])

    differing = [key for key in first | second if first.get(key) != second.get(key)]
    if len(differing) <= 1 and first.keys() == second.keys():
        return sweep(first, second)
    # One grid would also train every mixture of the two.
    compare = shlex.join(["lmkiln", "compare", a.runs[0].name, b.runs[0].name])
    return " && ".join((sweep(first), sweep(second), compare))


def _recipe(group: Group, other: Group) -> dict[str, Any]:
    """Return the keys that would train the group's model again."""
    run = group.runs[0]
    own = {key: value for key, value in run.params.items() if is_setting(run, key)}
    for key in own.keys() & run.auto.keys() & other.runs[0].auto.keys():
        if group.values.get(key) != other.values.get(key):  # `auto` alone would give only one
            own[key] = run.auto[key]
    return own | {f"{stage}.source": "none" for stage in paths.TUNED if stage not in run.tuned}


def _spelt(value: object) -> str:
    """Write a value as an item of a YAML list."""
    is_word = isinstance(value, str) and re.fullmatch(r"\w[\w./-]*(:\w[\w./-]*)?", value)
    if is_word and parse_yaml(str(value), "A value") == value:
        return str(value)
    return json.dumps(value, ensure_ascii=False)
