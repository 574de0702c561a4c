"""Read the prompts of grpo.source, and hold some out."""

from typing import Annotated, Self

from lmkiln.config import only
from lmkiln.data.config import DataConfig, PromptsConfig
from lmkiln.pipeline.records import store_records
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sources import Files, Hashes, files_of
from lmkiln.workspace import paths


class Settings(StageSettings):
    grpo: Annotated[PromptsConfig, only(*PromptsConfig.model_fields)] | None = None
    files: Hashes | None = None
    data: Annotated[DataConfig, only("encoding")] | None = None
    reward: dict[str, bool] | None = None  # whether it is `exact`, which needs answers

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        if not params.grpo.is_on:
            return cls()
        data = params.data if params.grpo.is_local else None
        return cls(
            grpo=params.grpo,
            files=files_of("grpo", files),
            data=data,
            reward={"is_exact": params.grpo.reward == "exact"},
        )


def run(recipe: Recipe) -> None:
    settings = recipe.read(Settings)
    store_records(
        settings.grpo or PromptsConfig(),
        settings.data,
        paths.PROMPTS,
        with_answers=settings.reward == {"is_exact": True},
    )
