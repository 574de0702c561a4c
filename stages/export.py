"""Write the model in other runtimes' formats."""

from lmkiln.console import count
from lmkiln.export.config import ExportConfig
from lmkiln.export.formats import export
from lmkiln.pipeline import paths
from lmkiln.pipeline.stage import Recipe, run_stage


def main() -> None:
    recipe = Recipe("export")
    settings = recipe.settings
    history = (
        f"Trained with lmkiln from {settings['model']['init']}, on "
        f"{count(settings['train']['tokens'])} tokens of {settings['data']['source']}."
    )
    export(recipe.section("export", ExportConfig), paths.MODEL, history, paths.EXPORT)


if __name__ == "__main__":
    run_stage(main)
