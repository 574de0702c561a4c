"""Choose how this machine will compute the recipe, by timing the real step."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("tune")  # lmkiln/pipeline/tune.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
