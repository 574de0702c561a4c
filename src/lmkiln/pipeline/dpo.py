"""Tune the last model on the preferences, from its last checkpoint if it has one."""

from typing import Annotated, Self

from lmkiln.config import all_but, only
from lmkiln.data.config import RecordsConfig
from lmkiln.files import write_versioned
from lmkiln.model.config import ModelConfig
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Launch, Recipe, StageSettings
from lmkiln.recipe.sources import Files
from lmkiln.training.post_config import DpoConfig
from lmkiln.workspace import paths


class Settings(StageSettings):
    dpo: Annotated[DpoConfig, all_but(*RecordsConfig.model_fields)] | None = None
    model: Annotated[ModelConfig, only("arch", "init")] | None = None

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        return super().of(params, files) if params.dpo.is_on else cls()


def run(recipe: Recipe) -> None:
    settings = recipe.read(Settings)
    if not (settings.dpo and settings.model):
        write_versioned(paths.DPO / "metrics.json", 1, {})
        return
    from lmkiln.pipeline.post_training import tune_on  # imports torch

    launch, published = Recipe("launch").read(Launch), settings.model.init != "scratch"
    tune_on(paths.PREFERENCES, settings.dpo, recipe, launch, published=published)
