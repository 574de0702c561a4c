"""Continue the prompts, and have any chat model answer questions."""

from lmkiln.stage import Recipe, paths, run_stage, sample


def main() -> None:
    sample(Recipe("sample").section("sample"), paths.MODEL, paths.SAMPLES, paths.CHAT)


if __name__ == "__main__":
    run_stage(main)
