"""Validate params.yaml, and write each stage's recipe."""

from pathlib import Path

from lmkiln.errors import LmkilnError
from lmkiln.pipeline.params_file import load_params
from lmkiln.pipeline.recipes import write_recipes
from lmkiln.pipeline.runs import home, remove_finished
from lmkiln.pipeline.stage import run_stage
from lmkiln.pipeline.template import refresh


def main() -> None:
    if home(Path()) == Path.cwd() and refresh(Path()):  # DVC has already read the old dvc.yaml
        raise LmkilnError("The workspace was brought up to this version of lmkiln. Run again.")
    write_recipes(load_params(Path()), Path())
    remove_finished(Path())  # the checkpoints of a run that DVC has since cached


if __name__ == "__main__":
    run_stage(main)
