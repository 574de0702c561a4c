"""Tune the last model on rewards for its own replies, from its last checkpoint if it has one."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("grpo")  # lmkiln/pipeline/grpo.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
