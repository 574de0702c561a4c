"""Train the model under torchrun."""

from lmkiln.hardware.config import HardwareConfig
from lmkiln.hardware.probe import probe
from lmkiln.model.config import ModelConfig
from lmkiln.pipeline import paths
from lmkiln.pipeline.jobs import training_job
from lmkiln.pipeline.stage import Recipe, run_stage
from lmkiln.training.config import TrainSettings
from lmkiln.training.launch import launch
from lmkiln.tuning.tune import current_plan
from lmkiln.tuning.workload import read_workload


def main() -> None:
    recipe, here = Recipe("train"), probe()
    # The pins and the plan are read without being dependencies: neither may make a model stale.
    pins = Recipe("tune").section("hardware", HardwareConfig)
    plan = current_plan(paths.PLAN, read_workload(paths.WORKLOAD), pins, here)
    model, train = recipe.section("model", ModelConfig), recipe.section("train", TrainSettings)
    launch(training_job(model, train, plan, here))


if __name__ == "__main__":
    run_stage(main)
