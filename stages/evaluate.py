"""Score the model on the validation text."""

from lmkiln.evaluation.validation import evaluate
from lmkiln.pipeline import paths
from lmkiln.pipeline.stage import Recipe, run_stage


def main() -> None:
    Recipe("evaluate")  # it holds no setting that applies, but refuses code edited since
    evaluate(paths.MODEL, paths.VAL_SHARDS, paths.EVAL_METRICS)


if __name__ == "__main__":
    run_stage(main)
