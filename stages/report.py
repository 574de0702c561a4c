"""Write the run's report as one HTML file."""

from lmkiln.stage import Recipe, paths, run_stage, write_report


def main() -> None:
    recipe = Recipe("report").settings
    results = paths.MODEL, paths.TRAIN, paths.EVAL_METRICS, paths.SAMPLES
    write_report(recipe, *results, paths.REPORT, paths.DESCRIPTION, paths.CHAT)


if __name__ == "__main__":
    run_stage(main)
