"""Read the preferences of dpo.source, and hold some out."""

from typing import Annotated, Self

from lmkiln.config import only
from lmkiln.data.config import DataConfig, PreferencesConfig
from lmkiln.pipeline.records import store_records
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sources import Files, Hashes, files_of
from lmkiln.workspace import paths


class Settings(StageSettings):
    dpo: Annotated[PreferencesConfig, only(*PreferencesConfig.model_fields)] | None = None
    files: Hashes | None = None
    data: Annotated[DataConfig, only("encoding")] | None = None

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        if not params.dpo.is_on:
            return cls()
        data = params.data if params.dpo.is_local else None
        return cls(dpo=params.dpo, files=files_of("dpo", files), data=data)


def run(recipe: Recipe) -> None:
    settings = recipe.read(Settings)
    store_records(settings.dpo or PreferencesConfig(), settings.data, paths.PREFERENCES)
