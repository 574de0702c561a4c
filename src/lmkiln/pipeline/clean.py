"""Filter, decontaminate and deduplicate the text."""

from typing import Annotated, Self

from lmkiln.config import only
from lmkiln.data.config import CLEANING_KEYS, DataConfig
from lmkiln.evaluation.config import EvalConfig
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sources import Files, Hashes, files_of
from lmkiln.workspace import paths


class Settings(StageSettings):
    data: Annotated[DataConfig, only(*CLEANING_KEYS)]
    # With tasks.json as a dependency, any change of tasks would repeat the deduplication.
    eval: Annotated[EvalConfig, only("tasks")] | None = None
    files: Hashes | None = None

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        if params.data.decontaminate:
            return cls(data=params.data, eval=params.eval, files=files_of("eval", files))
        return cls(data=params.data)


def run(recipe: Recipe) -> None:
    from lmkiln.data.clean import clean
    from lmkiln.data.tasks import load_tasks
    from lmkiln.hardware.host import cores
    from lmkiln.storage.earlier_parts import EarlierParts

    settings, home, earlier = recipe.read(Settings), paths.home(), EarlierParts(recipe)
    tasks = load_tasks((settings.eval or EvalConfig()).sources, home, home / paths.DOWNLOADS)
    clean(settings.data, paths.TEXT, paths.CLEANING, tasks, recipe.plugins(), cores(), earlier)
