"""Tell of the run in one HTML file."""

from lmkiln.evaluation.report import write_report
from lmkiln.pipeline import paths
from lmkiln.pipeline.stage import Recipe, run_stage


def main() -> None:
    recipe = Recipe("report").settings
    write_report(recipe, paths.MODEL, paths.TRAIN, paths.EVAL_METRICS, paths.SAMPLES, paths.REPORT)


if __name__ == "__main__":
    run_stage(main)
