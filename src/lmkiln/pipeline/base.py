"""Fetch the model that training starts from, and its teacher, if it has them."""

from typing import Annotated, Any, Self

from lmkiln.config import only
from lmkiln.data.config import TokenizerConfig
from lmkiln.recipe.params import Params, claims_of
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sources import Files, Hashes, files_of
from lmkiln.training.config import TrainConfig
from lmkiln.workspace import paths


class Settings(StageSettings):
    model: dict[str, Any]  # only the keys that params.yaml states, which the model must match
    tokenizer: TokenizerConfig
    files: Hashes
    train: Annotated[TrainConfig, only("teacher")] | None = None

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        is_used = params.model.init != "scratch"
        tokenizer = (params.tokenizer if is_used else TokenizerConfig(source="init")).resolved()
        own = files_of("model", files) | files_of("train", files)
        train = params.train if params.train.teacher != "none" else None
        return cls(model=claims_of(params), tokenizer=tokenizer, files=own, train=train)


def run(recipe: Recipe) -> None:
    from lmkiln.interop.loading import store_base, store_teacher

    settings = recipe.read(Settings)
    store_base(settings.model, settings.tokenizer, paths.home(), paths.BASE)
    if settings.train:
        out = paths.BASE / paths.TEACHER
        store_teacher("train.teacher", settings.train.teacher, paths.home(), out)
