"""Fetch the text, and split it into training and validation documents."""

from lmkiln.data.config import DataConfig
from lmkiln.data.corpus import download
from lmkiln.pipeline import paths
from lmkiln.pipeline.stage import Recipe, run_stage


def main() -> None:
    download(Recipe("download").section("data", DataConfig), paths.TEXT)


if __name__ == "__main__":
    run_stage(main)
