"""Whether the user has set a key that `lmkiln size` would otherwise choose.

params.yaml states every key. So one counts as unset while it has the value that `lmkiln size` last
gave it, or else its default, unless `lmkiln set` has named it since.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.files import read_versioned, write_versioned
from lmkiln.recipe.params import Params
from lmkiln.recipe.params_file import recipe_values
from lmkiln.workspace import paths

VERSION = 1
KEYS = ("tokenizer.vocab_size", "model.context")


def unset_keys(params: Params, root: Path) -> list[str]:
    values, unset = recipe_values(params), recipe_values(Params()) | _read(root)
    return [key for key in KEYS if values[key] == unset[key]]


def remember(root: Path, values: Mapping[str, Any]) -> None:
    """Note the values that lmkiln has chosen. None stands for one of the user's own."""
    if own := {key: values[key] for key in KEYS if key in values}:
        write_versioned(root / paths.SIZED, VERSION, {"values": _read(root) | own})


def forget(root: Path) -> None:
    (root / paths.SIZED).unlink(missing_ok=True)


def _read(root: Path) -> dict[str, Any]:
    path = root / paths.SIZED
    return dict(read_versioned(path, VERSION)["values"]) if path.exists() else {}
