"""Fetch the items of the evaluation tasks."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("tasks")  # lmkiln/pipeline/tasks.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
