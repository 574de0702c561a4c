"""Read the conversations of chat.source, hold some out, and fetch any chat.teacher."""

from typing import Annotated, Self

from lmkiln.config import only
from lmkiln.data.config import ConversationsConfig, DataConfig
from lmkiln.pipeline.records import store_records
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sources import Files, Hashes, files_of
from lmkiln.training.post_config import ChatConfig
from lmkiln.workspace import paths


class Settings(StageSettings):
    chat: Annotated[ChatConfig, only(*ConversationsConfig.model_fields, "teacher")] | None = None
    files: Hashes | None = None
    data: Annotated[DataConfig, only("encoding")] | None = None

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        if not params.chat.is_on:
            return cls()
        data = params.data if params.chat.is_local else None
        return cls(chat=params.chat, files=files_of("chat", files), data=data)


def run(recipe: Recipe) -> None:
    settings = recipe.read(Settings)
    store_records(config := settings.chat or ChatConfig(), settings.data, paths.CONVERSATIONS)
    if config.teacher != "none":
        from lmkiln.interop.loading import store_teacher

        out = paths.CONVERSATIONS / paths.TEACHER
        store_teacher("chat.teacher", config.teacher, paths.home(), out)
