"""Fetch the text, and split it into training and validation documents."""

from pathlib import Path

from lmkiln.data.config import DataConfig
from lmkiln.data.sources import download
from lmkiln.pipeline import paths
from lmkiln.pipeline.runs import home
from lmkiln.pipeline.stage import Recipe, run_stage


def main() -> None:
    recipe, base = Recipe("download"), home(Path())
    data = recipe.section("data", DataConfig)
    download(data, paths.TEXT, base, base / paths.DOWNLOADS, recipe.settings["files"])


if __name__ == "__main__":
    run_stage(main)
