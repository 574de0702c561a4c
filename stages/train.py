"""Train the model under torchrun, from its last checkpoint if it has one."""

from lmkiln.hardware.config import HardwareConfig
from lmkiln.hardware.probe import probe
from lmkiln.model.config import ModelConfig
from lmkiln.pipeline import paths
from lmkiln.pipeline.jobs import training_job
from lmkiln.pipeline.stage import Recipe, run_stage
from lmkiln.pipeline.training import train_resumably
from lmkiln.training.config import TrainSettings
from lmkiln.tuning.tune import current_tuning
from lmkiln.tuning.workload import read_workload


def main() -> None:
    recipe, launch, here = Recipe("train"), Recipe("launch"), probe()
    # The pins and the plan are read without being dependencies: neither may make a model stale.
    pins = launch.section("hardware", HardwareConfig)
    tuning = current_tuning(paths.PLAN, read_workload(paths.WORKLOAD), pins, here)
    model, train = recipe.section("model", ModelConfig), recipe.section("train", TrainSettings)
    job = training_job(model, train, tuning.require_plan(), here, trials=tuning.trials)
    train_resumably(job, recipe, launch)


if __name__ == "__main__":
    run_stage(main)
