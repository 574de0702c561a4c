"""Fetch the text, and split it into training and validation documents."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("download")  # lmkiln/pipeline/download.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
