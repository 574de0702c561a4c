"""Fetch the items of the evaluation tasks."""

from pathlib import Path

from lmkiln.data.tasks import prepare_tasks
from lmkiln.evaluation.config import EvalConfig
from lmkiln.pipeline import paths
from lmkiln.pipeline.runs import home
from lmkiln.pipeline.stage import Recipe, run_stage


def main() -> None:
    config, base = Recipe("tasks").section("eval", EvalConfig), home(Path())
    prepare_tasks(config.sources, base, base / paths.DOWNLOADS, paths.TASKS)


if __name__ == "__main__":
    run_stage(main)
