"""Filter, decontaminate and deduplicate the text."""

from lmkiln.stage import EarlierParts, Recipe, clean, cores, load_tasks, paths, run_stage


def main() -> None:
    recipe, home = Recipe("clean"), paths.home()
    data = recipe.section("data")
    # Loaded here: as a dependency, any change of tasks would repeat the deduplication.
    sources = recipe.section("eval").sources if data.decontaminate else {}
    tasks = load_tasks(sources, home, home / paths.DOWNLOADS)
    clean(data, paths.TEXT, paths.CLEANING, tasks, recipe.plugins(), cores(), EarlierParts(recipe))


if __name__ == "__main__":
    run_stage(main)
