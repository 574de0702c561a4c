"""Filter, decontaminate and deduplicate the text."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("clean")  # lmkiln/pipeline/clean.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
