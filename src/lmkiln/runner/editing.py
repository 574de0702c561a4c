"""A change to params.yaml as `lmkiln set` makes it: with what follows from it, and checked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.config import is_plugin, parse_count
from lmkiln.errors import LmkilnError
from lmkiln.model.config import ModelConfig
from lmkiln.pipeline.recipes import workspace_plugins
from lmkiln.recipe.params import Params, claims_of, validate_value
from lmkiln.recipe.params_file import dotted, load_params, preset_values, set_params
from lmkiln.recipe.sources import absent_sources, source_hashes
from lmkiln.workspace import paths
from lmkiln.workspace.dvc import has_remote
from lmkiln.workspace.paths import home
from lmkiln.workspace.template import template_folder
from lmkiln.workspace.yaml_files import read_yaml


def change_params(
    root: Path,
    values: Mapping[str, Any],
    preset: Mapping[str, Any] | None = None,
    origin: str = str(paths.PARAMS),
    *,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Set keys in params.yaml and return all that was set: `model.init` also sets the shape."""
    preset = dict(preset or {})
    init = values.get("model.init", "scratch")
    if init != "scratch":
        from lmkiln.interop.loading import (
            check_claims,  # slow to import
            values_from,
        )

        validate_value("model.init", init)
        context = parse_count(preset.get("model.context") or _context(root))
        values = values_from(init, context, home(root)) | dict(values)

    if "train.tokens" in values and _stated(root, "train", "epochs") not in (None, "none"):
        values = {"train.epochs": "none", **values}  # or else it would stand in their place

    def check(params: Params) -> None:
        # With shared storage a path need not exist: results made from it elsewhere will do.
        for source in [] if has_remote(root) else absent_sources(params.model_dump(), root):
            if any(source.key.startswith(key) for key in values):
                source_hashes(source, root)  # raises unless an earlier run has recorded them
        if "data.mix" in values or any(map(is_plugin, values.values())):
            workspace_plugins(params, root)
        if init != "scratch":
            check_claims(claims_of(params), params.tokenizer, home(root))

    set_params(root, preset | dict(values), check, origin, dry_run=dry_run)
    return dict(values)


def apply_overrides(
    root: Path, preset: str | None, overrides: Mapping[str, Any], *, dry_run: bool = False
) -> None:
    """Give params.yaml a run's preset and overrides. The latter may be dotted or nested."""
    values = dotted(overrides)
    recipe = preset_values(preset, home(root), template_folder()) if preset else {}
    try:
        change_params(root, values, recipe, "overrides", dry_run=dry_run)
    except LmkilnError:
        load_params(home(root))  # the fault may be that of params.yaml itself
        raise


def _stated(root: Path, section: str, key: str) -> Any:
    """Read one key alone, since the file may be invalid until the change is made."""
    try:
        return read_yaml(root / paths.PARAMS)[section][key]
    except (KeyError, TypeError):
        return None


def _context(root: Path) -> int:
    try:
        return parse_count(_stated(root, "model", "context"))
    except ValueError:
        return ModelConfig().context
