"""Read the conversations of chat.source, and hold some out."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("conversations")  # lmkiln/pipeline/conversations.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
