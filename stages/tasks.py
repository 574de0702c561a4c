"""Fetch the items of the evaluation tasks."""

from lmkiln.stage import Recipe, paths, prepare_tasks, run_stage


def main() -> None:
    config, home = Recipe("tasks").section("eval"), paths.home()
    prepare_tasks(
        config.sources, home, home / paths.DOWNLOADS, paths.TASKS, config.scoring, config.shots
    )


if __name__ == "__main__":
    run_stage(main)
