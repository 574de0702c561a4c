"""Continue the prompts, and have the last tuned model answer questions."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("sample")  # lmkiln/pipeline/sample.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
