"""Train a tokenizer on the training text, or fetch a published one."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("tokenizer")  # lmkiln/pipeline/tokenizer.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
