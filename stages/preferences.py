"""Read the preferences of dpo.source, and hold some out."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("preferences")  # lmkiln/pipeline/preferences.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
