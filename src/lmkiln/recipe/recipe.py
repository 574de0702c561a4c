"""A stage's recipe: the settings and the code that its result depends on.

DVC records a stage's parameters after the stage ends, so an edit made during training would be
filed as that run's. Recipes are written before anything runs, and stages read nothing else.
"""

from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, overload

from pydantic import ValidationError

from lmkiln.checkpoint.folder import CheckpointConfig
from lmkiln.config import Config
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.interop.export.config import ExportConfig
from lmkiln.plugins.plugin import Plugin
from lmkiln.recipe.code import changed_modules, code_hashes, plugin_names, read_plugins
from lmkiln.recipe.params import LoggingConfig, Params
from lmkiln.recipe.sources import Files
from lmkiln.workspace import paths

C = TypeVar("C", bound=Config)
VERSION = 2


class StageSettings(Config):
    """What a stage reads. Each field is a section of params.yaml, or a part of one."""

    # What was wrong with the stage's earlier results, as users will be told. A new entry raises the
    # recipe's revision, which makes them all stale. New mathematics gets a new key instead.
    corrections: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        """Choose the settings, in a form in which `auto` and its value are the same."""
        return cls(**{section: getattr(params, section) for section in cls.model_fields})


class Launch(StageSettings):
    """How training is run. No stage depends on this recipe, so it never makes a model stale."""

    hardware: HardwareConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig
    export: ExportConfig  # so that a tokenizer that cannot be exported is refused before training


class Recipe:
    """The recipe of the running stage."""

    def __init__(self, stage: str) -> None:
        content = read_versioned(paths.recipe_path(stage), VERSION)
        self.stage, self.settings, self.code = stage, content["settings"], content["code"]
        self.revision: int = content["revision"]
        self.opened: dict[str, str] = content.get("opened", {})
        self.require_same_code()

    def require_same_code(self) -> None:
        now = code_hashes(self.stage, Path(), plugin_names(self.settings))
        if changed := changed_modules(self.code, now):
            raise LmkilnError(
                f"{', '.join(changed)} changed after the recipe for {self.stage} was written, so "
                "the result would be filed under other code. Run again, with the recipe stage."
            )

    def read(self, kind: type[C]) -> C:
        """Return a built-in stage's settings."""
        return kind(**{name: self.settings[name] for name in self.settings.keys() - {"custom"}})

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
