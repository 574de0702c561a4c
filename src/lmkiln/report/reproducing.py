"""The commands that make a run again in a fresh folder."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from lmkiln.plugins.plugin import Plugin

Row = Mapping[str, Any]

LAYOUT = ("shard", "tensor_parallel", "pipeline_parallel")
PINNED = (
    *("device", "processes", "micro_batch", "precision", "attention", "loss", "matmul"),
    *("compile", "recompute", *LAYOUT),
)


def with_code(recipe: Mapping[str, Row], plugins: Iterable[Plugin]) -> dict[str, Row]:
    """Add the user's modules to the files that a recipe reads."""
    code = {
        name: hashlib.sha256(content).hexdigest()
        for plugin in plugins
        for name, content in plugin.files.items()
    }
    return {**recipe, "files": {**recipe.get("files", {}), **code}}


def reproducing_command(recipe: Mapping[str, Row], plan: Row | None = None) -> str:
    """Return one shell command, which stops at its first failure.

    It sets every key of the recipe, so it survives a change of defaults, and pins any `plan`.
    """
    sections = [_assignments(name, keys) for name, keys in recipe.items() if name != "files"]
    needs = recipe.get("files", {}).items()
    commands = [
        ["lmkiln init again", *(shlex.quote(f"--needs={name}={own}") for name, own in needs)],
        ["cd again"],
        ["lmkiln set", *filter(None, sections)],
    ]
    if plan:
        pins = {key: plan[key] for key in PINNED if key in plan}
        if plan.get("nodes", 1) > 1:  # one machine could not take that layout
            pins = {key: value for key, value in pins.items() if key not in LAYOUT}
        commands.append([f"lmkiln set {_assignments('hardware', pins)}"])
    return " &&\n".join(" \\\n  ".join(lines) for lines in (*commands, ["lmkiln run"]))


def without_paths(text: str) -> str:
    """Replace each absolute path, which would reveal this machine's files."""
    return re.sub(r"""(?<![^\s"'(=])~?/[^\s"'/]+/[^\s"']*""", "PATH", text)


def _assignments(section: str, values: Row) -> str:
    texts = {key: _yaml(value) for key, value in values.items()}
    if section == "custom":  # the other sections' sources are renamed in the recipe
        texts = {key: re.sub(r'"~?/[^"]+"', '"PATH"', text) for key, text in texts.items()}
    return " ".join(shlex.quote(f"{section}.{key}={text}") for key, text in texts.items())


def _yaml(value: object) -> str:
    is_word = isinstance(value, str) and value.isalpha()
    if is_word and str(value).lower() not in ("true", "false", "null"):
        return str(value)
    return json.dumps(value, ensure_ascii=False)
