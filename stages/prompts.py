"""Read the prompts of grpo.source, and hold some out."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("prompts")  # lmkiln/pipeline/prompts.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
