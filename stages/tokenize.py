"""Encode the text into shards."""

from lmkiln.data.config import DataConfig
from lmkiln.data.encoding import tokenize
from lmkiln.data.tokenizer import load_tokenizer
from lmkiln.pipeline import paths
from lmkiln.pipeline.stage import Recipe, run_stage


def main() -> None:
    data = Recipe("tokenize").section("data", DataConfig)
    tokenizer = load_tokenizer(paths.TOKENIZER)
    limit = None if data.tokens == "all" else data.tokens
    tokenize(paths.TEXT, "val", tokenizer, paths.VAL_SHARDS)
    tokenize(paths.TEXT, "train", tokenizer, paths.TRAIN_SHARDS, limit)


if __name__ == "__main__":
    run_stage(main)
