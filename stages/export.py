"""Write the model, or the chat model if there is one, in other runtimes' formats."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("export")  # lmkiln/pipeline/export.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
