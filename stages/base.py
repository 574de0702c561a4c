"""Fetch the model that training starts from, if there is one."""

from pathlib import Path

from lmkiln.data.config import TokenizerConfig
from lmkiln.pipeline import paths
from lmkiln.pipeline.base import store_base
from lmkiln.pipeline.runs import home
from lmkiln.pipeline.stage import Recipe, run_stage


def main() -> None:
    recipe = Recipe("base")
    tokenizer = recipe.section("tokenizer", TokenizerConfig)
    store_base(recipe.settings["model"], tokenizer, home(Path()), paths.BASE)


if __name__ == "__main__":
    run_stage(main)
