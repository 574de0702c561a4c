"""Continue the prompts."""

from lmkiln.evaluation.config import SampleConfig
from lmkiln.evaluation.samples import sample
from lmkiln.pipeline import paths
from lmkiln.pipeline.stage import Recipe, run_stage


def main() -> None:
    sample(Recipe("sample").section("sample", SampleConfig), paths.MODEL, paths.SAMPLES)


if __name__ == "__main__":
    run_stage(main)
