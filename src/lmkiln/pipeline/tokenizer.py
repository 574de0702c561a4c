"""Train a tokenizer on the training text, or fetch a published one."""

from typing import Annotated, Self

from lmkiln.config import only
from lmkiln.data.config import DataConfig, TokenizerConfig
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sources import Files, Hashes, files_of
from lmkiln.workspace import paths


class Settings(StageSettings):
    tokenizer: TokenizerConfig
    files: Hashes
    # An extension that enlarges the data keeps the tokenizer that this much of it gave.
    data: Annotated[DataConfig, only("tokens")] | None = None

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        config = (
            params.tokenizer if params.model.init == "scratch" else TokenizerConfig(source="init")
        )
        first = next((run.data_tokens for run in params.train.lineage if run.data_tokens), None)
        data = DataConfig(tokens=first) if first and config.source == "train" else None
        return cls(tokenizer=config.resolved(), files=files_of("tokenizer", files), data=data)


def run(recipe: Recipe) -> None:
    from lmkiln.data.tokenizer.sources import build_tokenizer
    from lmkiln.data.tokenizer.tokenizers import load_tokenizer

    settings = recipe.read(Settings)
    config, limit = settings.tokenizer, (settings.data or DataConfig()).token_limit
    if config.source == "init":
        load_tokenizer(paths.BASE).save(paths.TOKENIZER)
    else:
        build_tokenizer(config, paths.TEXT, paths.TOKENIZER, paths.home(), paths.CLEANING, limit)
