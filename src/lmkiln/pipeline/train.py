"""Train the model, from its last checkpoint if it has one."""

from typing import Self

from lmkiln.model.config import ModelConfig
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Launch, Recipe, StageSettings
from lmkiln.recipe.sources import Files
from lmkiln.training.config import TrainSettings
from lmkiln.workspace import paths


class Settings(StageSettings):
    model: ModelConfig
    train: TrainSettings
    mix: dict[str, list[float]] | None = None  # each source's weight, and that during the decay

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        mix = {name: list(weights) for name, weights in params.data.weights.items()} or None
        return cls(
            model=params.train.model_for(params.model),
            train=params.train.resolved(params.model),
            mix=mix,
        )

    @property
    def weights(self) -> dict[str, tuple[float, float]]:
        return {name: (early, late) for name, (early, late) in (self.mix or {}).items()}


def run(recipe: Recipe) -> None:
    train(recipe, Recipe("launch"))


def train(recipe: Recipe, launch: Recipe) -> None:
    """Train on this machine's plan, which is read without being a dependency."""
    from lmkiln.pipeline import jobs

    settings = recipe.read(Settings)
    if settings.train.tokens:
        jobs.pretrain(
            settings.model, settings.train, settings.mix or {}, recipe, launch.read(Launch)
        )
    else:
        from lmkiln.data.shards.replay import keep_replay
        from lmkiln.data.tokenizer.tokenizers import load_tokenizer
        from lmkiln.training.results import write_untrained

        write_untrained(paths.BASE, settings.model, paths.MODEL, paths.TRAIN, paths.VAL_SHARDS)
        keep_replay(paths.TRAIN_SHARDS, settings.weights, load_tokenizer(paths.BASE), paths.MODEL)
