"""Fetch the text, and split it into training and validation documents."""

from typing import Annotated, Self

from lmkiln.config import all_but
from lmkiln.data.config import CLEANING_KEYS, WEIGHT_KEYS, DataConfig
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sources import Files, Hashes, files_of
from lmkiln.workspace import paths


class Settings(StageSettings):
    data: Annotated[DataConfig, all_but(*CLEANING_KEYS, mix={"__all__": set(WEIGHT_KEYS)})]
    files: Hashes

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        return cls(data=params.data.resolved(), files=files_of("data", files))


def run(recipe: Recipe) -> None:
    from lmkiln.data.download import download
    from lmkiln.hardware.host import cores
    from lmkiln.storage.earlier_parts import EarlierParts

    settings, home, earlier = recipe.read(Settings), paths.home(), EarlierParts(recipe)
    downloads, plugins = home / paths.DOWNLOADS, recipe.plugins()
    download(settings.data, paths.TEXT, home, downloads, settings.files, plugins, earlier, cores())
