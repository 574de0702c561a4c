"""Validate params.yaml, and write each stage's recipe."""

from pathlib import Path

from lmkiln.pipeline.params_file import load_params
from lmkiln.pipeline.recipes import write_recipes
from lmkiln.pipeline.runs import remove_finished
from lmkiln.pipeline.stage import run_stage


def main() -> None:
    write_recipes(load_params(Path()), Path())
    remove_finished(Path())  # the checkpoints of a run that DVC has since cached


if __name__ == "__main__":
    run_stage(main)
