"""Encode the text into shards."""

from typing import Annotated

from lmkiln.config import only
from lmkiln.data.config import DataConfig
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.workspace import paths


class Settings(StageSettings):
    data: Annotated[DataConfig, only("tokens")]


def run(recipe: Recipe) -> None:
    from lmkiln.data.shards.encoding import tokenize
    from lmkiln.data.tokenizer.tokenizers import load_tokenizer
    from lmkiln.storage.earlier_parts import EarlierParts

    limit, earlier = recipe.read(Settings).data.token_limit, EarlierParts(recipe)
    tokenizer = load_tokenizer(paths.TOKENIZER)
    tokenize(paths.TEXT, "val", tokenizer, paths.VAL_SHARDS, None, paths.CLEANING, earlier)
    tokenize(paths.TEXT, "train", tokenizer, paths.TRAIN_SHARDS, limit, paths.CLEANING, earlier)
