"""Checks of a flow run's parameters, which come before any waiting."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lmkiln.errors import LmkilnError, suggest
from lmkiln.recipe.params import validate_value
from lmkiln.recipe.params_file import dotted
from lmkiln.runner.editing import apply_overrides
from lmkiln.workspace.graph import named_stages, read_graph

TEXT = (str, "text")
KINDS = {
    "preset": TEXT,
    "overrides": (Mapping, 'keys with their values, such as {"train.lr": 0.02}'),
    "target": TEXT,
    "note": TEXT,
}


def check_names(parameters: Mapping[str, Any], known: Collection[str]) -> None:
    for name in parameters:
        if name not in known:
            raise LmkilnError(
                f"There is no parameter {name}.{suggest(name, known)} "
                f"The parameters are: {', '.join(known)}."
            )


def check_values(parameters: Mapping[str, Any]) -> None:
    """Refuse what is wrong in every workspace."""
    for name, (kind, wanted) in KINDS.items():
        if (value := parameters.get(name)) is not None and not isinstance(value, kind):
            given = json.dumps(value, ensure_ascii=False, default=str)
            raise LmkilnError(f"{name} is {given}, and should be {wanted}.")
    try:
        for key, value in dotted(parameters.get("overrides") or {}).items():
            validate_value(key, value)
    except LmkilnError as error:
        raise LmkilnError(f"overrides: {error}") from None


def check_in_workspace(
    root: Path, preset: str | None, overrides: Mapping[str, Any], target: str | None
) -> None:
    """Refuse what does not fit this workspace. It is only read, so this needs no lock."""
    if target:
        named_stages(read_graph(root), target)
    apply_overrides(root, preset, overrides, dry_run=True)
