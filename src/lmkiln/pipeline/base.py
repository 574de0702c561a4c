"""Fetch the model that training starts from, if there is one."""

from typing import Any, Self

from lmkiln.data.config import TokenizerConfig
from lmkiln.recipe.params import Params, claims_of
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sources import Files, Hashes, files_of
from lmkiln.workspace import paths


class Settings(StageSettings):
    model: dict[str, Any]  # only the keys that params.yaml states, which the model must match
    tokenizer: TokenizerConfig
    files: Hashes

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        is_used = params.model.init != "scratch"
        tokenizer = (params.tokenizer if is_used else TokenizerConfig(source="init")).resolved()
        return cls(model=claims_of(params), tokenizer=tokenizer, files=files_of("model", files))


def run(recipe: Recipe) -> None:
    from lmkiln.interop.loading import store_base

    settings = recipe.read(Settings)
    store_base(settings.model, settings.tokenizer, paths.home(), paths.BASE)
