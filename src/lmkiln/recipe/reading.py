"""A stage's recipe, as the stage reads it."""

from pathlib import Path
from typing import Any, TypeVar, overload

from pydantic import ValidationError

from lmkiln.config import Config
from lmkiln.errors import (
    LmkilnError,
)
from lmkiln.files import read_versioned
from lmkiln.plugins.plugin import Plugin
from lmkiln.recipe.code import changed_modules, code_hashes
from lmkiln.recipe.corrections import revision_of
from lmkiln.recipe.params import Params
from lmkiln.recipe.plugins import plugin_names, read_plugins
from lmkiln.workspace import paths
from lmkiln.workspace.paths import recipe_path

C = TypeVar("C", bound=Config)
VERSION = 1  # of recipe files


class Recipe:
    def __init__(self, stage: str) -> None:
        content = read_versioned(recipe_path(stage), VERSION)
        self.stage, self.settings, self.code = stage, content["settings"], content["code"]
        self.opened: dict[str, str] = content.get("opened", {})
        self.revision = revision_of(stage, self.settings)
        self.require_same_code()

    def require_same_code(self) -> None:
        now = code_hashes(self.stage, Path(), self.revision, plugin_names(self.settings))
        if now != self.code:
            changed = changed_modules(self.stage, Path(), self.code, now) or ["lmkiln"]
            raise LmkilnError(
                f"{', '.join(changed)} changed after the recipe for {self.stage} was written, so "
                "the result would be filed under other code. Run again, with the recipe stage."
            )

    @property
    def custom(self) -> dict[str, Any]:
        """The `custom` section, without the sections of the user's own stages."""
        return dict(self.settings.get("custom", {}))

    def plugins(self) -> dict[str, Plugin]:
        """Read the user's model, optimizer or data source, as far as this recipe names them."""
        plugins = read_plugins(self.settings, Path())
        self.require_same_code()  # after reading, so that what was read is the recipe's code
        return plugins

    @overload
    def section(self, name: str) -> Any: ...
    @overload
    def section(self, name: str, kind: type[C]) -> C: ...
    def section(self, name: str, kind: type[Config] | None = None) -> Any:
        """Return a section as its config class, or as `kind`, which a user's own section needs."""
        if name not in self.settings:
            raise LmkilnError(
                f"The recipe of {self.stage} has {', '.join(self.settings)}, and no {name}."
            )
        kind = kind or type(getattr(Params(), name))
        try:
            return kind.model_validate(self.settings[name])
        except ValidationError as invalid:
            section = name if name in Params.model_fields else f"custom.{name}"
            problems = (
                f"{'.'.join(map(str, (section, *e['loc'][:1])))}: {e['msg']}."
                for e in invalid.errors()
            )
            raise LmkilnError(f"{paths.PARAMS}: {' '.join(problems)}") from None
