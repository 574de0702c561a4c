"""Write the model, or the chat model if there is one, in other runtimes' formats."""

from typing import Annotated, Self

from lmkiln.config import only
from lmkiln.interop.export.config import ExportConfig
from lmkiln.model.config import ModelConfig
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sharing import shareable
from lmkiln.recipe.sources import Files
from lmkiln.training.config import ChatConfig, TrainConfig
from lmkiln.workspace import paths


class Settings(StageSettings):
    export: ExportConfig
    # The rest is for the model card.
    data: dict[str, str]
    model: Annotated[ModelConfig, only("init")]
    train: Annotated[TrainConfig, only("tokens")]
    chat: Annotated[ChatConfig, only("source")] | None = None

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        params, _ = shareable(params, files)
        return cls(
            export=params.export,
            data={"source": ", ".join(text.source for text in params.data.sources.values())},
            model=params.model,
            train=TrainConfig(tokens=params.train.resolved(params.model).tokens),
            chat=params.chat if params.chat.is_on else None,
        )


def run(recipe: Recipe) -> None:
    from lmkiln.interop.export.formats import export
    from lmkiln.model.shape import trained_tokens

    settings = recipe.read(Settings)
    init, tokens = settings.model.init, trained_tokens(paths.MODEL, settings.train.tokens)
    history = f"Trained with lmkiln from {init}, on {tokens:,} tokens of {settings.data['source']}."
    if settings.chat:
        history = history if tokens else f"Made with lmkiln from {init}."
        history += f" Tuned on the conversations of {settings.chat.source}."
    export(
        settings.export, paths.CHAT_MODEL if settings.chat else paths.MODEL, history, paths.EXPORT
    )
