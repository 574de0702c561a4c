"""Read the conversations of chat.source, and hold some out."""

from typing import Annotated, Self

from lmkiln.config import only
from lmkiln.data.config import ConversationsConfig, DataConfig
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sources import Files, Hashes, files_of
from lmkiln.workspace import paths


class Settings(StageSettings):
    chat: Annotated[ConversationsConfig, only(*ConversationsConfig.model_fields)] | None = None
    files: Hashes | None = None
    data: Annotated[DataConfig, only("encoding")] | None = None

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        if not params.chat.is_on:
            return cls()
        data = params.data if params.chat.is_local else None
        return cls(chat=params.chat, files=files_of("chat", files), data=data)


def run(recipe: Recipe) -> None:
    from lmkiln.data.chat.splits import prepare_conversations

    settings, home = recipe.read(Settings), paths.home()
    config, encoding = (
        settings.chat or ConversationsConfig(),
        (settings.data or DataConfig()).encoding,
    )
    prepare_conversations(config, home, home / paths.DOWNLOADS, paths.CONVERSATIONS, encoding)
