"""Continue the prompts, and have the last tuned model answer questions."""

from lmkiln.inference.config import SampleConfig
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.workspace import paths


class Settings(StageSettings):
    corrections = ("a character of several byte tokens could come out as U+FFFD",)

    sample: SampleConfig


def run(recipe: Recipe) -> None:
    from lmkiln.inference.samples import sample

    sample(recipe.read(Settings).sample, paths.MODEL, paths.SAMPLES, paths.CHAT, paths.BASE)
