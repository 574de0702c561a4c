"""Score the model, and each tuned model, on the validation text and the tasks."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("evaluate")  # lmkiln/pipeline/evaluate.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
