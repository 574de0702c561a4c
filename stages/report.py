"""Write the run's report as one HTML file."""

from lmkiln.stage import Recipe, paths, present_run_name, run_stage, with_code, write_report


def main() -> None:
    recipe = Recipe("report")
    settings = with_code(recipe.settings, recipe.plugins().values())
    results = paths.MODEL, paths.TRAIN, paths.EVAL_METRICS, paths.SAMPLES
    name = present_run_name()
    write_report(settings, *results, paths.REPORT, paths.DESCRIPTION, paths.CHAT, name)


if __name__ == "__main__":
    run_stage(main)
