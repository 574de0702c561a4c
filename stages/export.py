"""Write the model, or the chat model if there is one, in other runtimes' formats."""

from lmkiln.stage import Recipe, export, paths, run_stage, trained_tokens


def main() -> None:
    recipe = Recipe("export")
    settings = recipe.settings
    tokens = trained_tokens(paths.MODEL, settings["train"]["tokens"])
    history = (
        f"Trained with lmkiln from {settings['model']['init']}, on "
        f"{tokens:,} tokens of {settings['data']['source']}."
    )
    model = paths.MODEL
    if "chat" in settings:
        history = history if tokens else f"Made with lmkiln from {settings['model']['init']}."
        history += f" Tuned on the conversations of {settings['chat']['source']}."
        model = paths.CHAT_MODEL
    export(recipe.section("export"), model, history, paths.EXPORT)


if __name__ == "__main__":
    run_stage(main)
