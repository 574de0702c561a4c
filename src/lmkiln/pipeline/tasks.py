"""Fetch the items of the evaluation tasks."""

from typing import Annotated, Self

from lmkiln.config import all_but
from lmkiln.evaluation.config import EvalConfig
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sources import Files, Hashes, files_of
from lmkiln.workspace import paths


class Settings(StageSettings):
    eval: Annotated[EvalConfig, all_but("limit")]
    files: Hashes

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        return cls(eval=params.eval, files=files_of("eval", files))


def run(recipe: Recipe) -> None:
    from lmkiln.data.tasks import prepare_tasks

    config, home = recipe.read(Settings).eval, paths.home()
    downloads = home / paths.DOWNLOADS
    prepare_tasks(config.sources, home, downloads, paths.TASKS, config.scoring, config.shots)
