"""Write the last model in other runtimes' formats."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("export")  # lmkiln/pipeline/export.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
