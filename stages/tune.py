"""Choose how this machine will compute the recipe, by trying."""

from lmkiln.data.tokenizer import load_tokenizer
from lmkiln.hardware.config import HardwareConfig
from lmkiln.hardware.probe import probe
from lmkiln.model.config import ModelConfig, base_shape
from lmkiln.pipeline import paths
from lmkiln.pipeline.stage import Recipe, run_stage
from lmkiln.training.config import TrainConfig
from lmkiln.tuning.tune import stored_tuning, tune
from lmkiln.tuning.workload import workload_of


def main() -> None:
    recipe = Recipe("tune")
    workload = workload_of(
        recipe.section("model", ModelConfig),
        recipe.section("train", TrainConfig),
        load_tokenizer(paths.TOKENIZER).vocab_size,
        base_shape(paths.BASE),
    )
    work = (workload, recipe.section("hardware", HardwareConfig), probe())
    (stored_tuning(paths.PLANNED, *work) or tune(*work)).write(paths.PLAN)
    paths.PLANNED.unlink(missing_ok=True)
    workload.write(paths.WORKLOAD)


if __name__ == "__main__":
    run_stage(main)
