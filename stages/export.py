"""Write the model in other runtimes' formats."""

from lmkiln.stage import Recipe, export, paths, run_stage, trained_tokens


def main() -> None:
    recipe = Recipe("export")
    settings = recipe.settings
    tokens = trained_tokens(paths.MODEL, settings["train"]["tokens"])
    history = (
        f"Trained with lmkiln from {settings['model']['init']}, on "
        f"{tokens:,} tokens of {settings['data']['source']}."
    )
    export(recipe.section("export"), paths.MODEL, history, paths.EXPORT)


if __name__ == "__main__":
    run_stage(main)
