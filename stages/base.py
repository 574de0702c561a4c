"""Fetch the model that training starts from, if there is one."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("base")  # lmkiln/pipeline/base.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
