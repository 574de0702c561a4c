"""Write the last model in other runtimes' formats."""

from typing import Annotated, Self

from lmkiln.config import only
from lmkiln.interop.export.config import ExportConfig
from lmkiln.model.config import ModelConfig
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sharing import shareable
from lmkiln.recipe.sources import Files
from lmkiln.training.config import TrainConfig
from lmkiln.training.post_config import ChatConfig, DpoConfig, GrpoConfig
from lmkiln.workspace import paths


class Settings(StageSettings):
    export: ExportConfig
    # The rest is for the model card.
    data: dict[str, str]
    model: Annotated[ModelConfig, only("init")]
    train: Annotated[TrainConfig, only("tokens")]
    chat: Annotated[ChatConfig, only("source")] | None = None
    dpo: Annotated[DpoConfig, only("source")] | None = None
    grpo: Annotated[GrpoConfig, only("source")] | None = None

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        params, _ = shareable(params, files)
        return cls(
            export=params.export,
            data={"source": ", ".join(text.source for text in params.data.sources.values())},
            model=params.model,
            train=TrainConfig(tokens=params.train.resolved(params.model).tokens),
        ).model_copy(update=params.post_training)


def run(recipe: Recipe) -> None:
    from lmkiln.interop.export.formats import export
    from lmkiln.model.shape import trained_tokens

    settings = recipe.read(Settings)
    init, tokens = settings.model.init, trained_tokens(paths.MODEL, settings.train.tokens)
    history = f"Trained with lmkiln from {init}, on {tokens:,} tokens of {settings.data['source']}."
    if tuned := [own for own in (settings.chat, settings.dpo, settings.grpo) if own]:
        history = history if tokens else f"Made with lmkiln from {init}."
        history += "".join(f" Tuned on the {own.noun} of {own.source}." for own in tuned)
    model = paths.TUNED[tuned[-1].section] / "model" if tuned else paths.MODEL
    export(settings.export, model, history, paths.EXPORT)
