"""Train a tokenizer on the training text, or fetch a published one."""

from pathlib import Path

from lmkiln.data.config import TokenizerConfig
from lmkiln.data.tokenizer import load_tokenizer
from lmkiln.data.vocabulary import build_tokenizer
from lmkiln.files import replacing_folder
from lmkiln.pipeline import paths
from lmkiln.pipeline.runs import home
from lmkiln.pipeline.stage import Recipe, run_stage


def main() -> None:
    config = Recipe("tokenizer").section("tokenizer", TokenizerConfig)
    if config.source == "init":
        with replacing_folder(paths.TOKENIZER) as new:
            load_tokenizer(paths.BASE).save(new)
    else:
        build_tokenizer(config, paths.TEXT, paths.TOKENIZER, home(Path()))


if __name__ == "__main__":
    run_stage(main)
