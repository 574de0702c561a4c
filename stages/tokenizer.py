"""Train a tokenizer on the training text, or fetch a published one."""

from lmkiln.stage import Recipe, build_tokenizer, load_tokenizer, paths, run_stage


def main() -> None:
    recipe = Recipe("tokenizer")
    config, tokens = recipe.section("tokenizer"), recipe.settings.get("data", {}).get("tokens")
    if config.source == "init":
        load_tokenizer(paths.BASE).save(paths.TOKENIZER)
    else:
        build_tokenizer(config, paths.TEXT, paths.TOKENIZER, paths.home(), paths.CLEANING, tokens)


if __name__ == "__main__":
    run_stage(main)
