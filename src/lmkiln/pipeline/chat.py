"""Tune the model on the conversations, from its last checkpoint if it has one."""

from pathlib import Path
from typing import Annotated, Self

from lmkiln.config import all_but, only
from lmkiln.data.config import ConversationsConfig
from lmkiln.files import write_versioned
from lmkiln.model.config import ModelConfig
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Launch, Recipe, StageSettings
from lmkiln.recipe.sources import Files
from lmkiln.training.post_config import ChatConfig
from lmkiln.workspace import paths


class Settings(StageSettings):
    chat: Annotated[ChatConfig, all_but(*ConversationsConfig.model_fields)] | None = None
    model: Annotated[ModelConfig, only("arch", "init")] | None = None

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        return super().of(params, files) if params.chat.is_on else cls()


def run(recipe: Recipe) -> None:
    tune_chat(recipe, Recipe("launch"), paths.CONVERSATIONS)


def tune_chat(recipe: Recipe, launch: Recipe, conversations: Path) -> None:
    settings = recipe.read(Settings)
    if not (settings.chat and settings.model):
        write_versioned(paths.CHAT_METRICS, 1, {})
        return
    from lmkiln.pipeline.post_training import tune_on  # imports torch

    published = settings.model.init != "scratch"
    tune_on(conversations, settings.chat, recipe, launch.read(Launch), published=published)
