"""Choose how this machine will compute the recipe, by timing the real step."""

import sys
from typing import Annotated, Self

from lmkiln.config import only
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.model.config import ModelConfig
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sources import Files
from lmkiln.training.config import TrainConfig
from lmkiln.workspace import paths

TUNED_FOR = (
    "tokens",
    "epochs",
    "max_epochs",
    "lineage",
    "batch_tokens",
    "optimizer",
    "sampled_softmax",
)


class Settings(StageSettings):
    model: ModelConfig
    train: Annotated[TrainConfig, only(*TUNED_FOR)]
    hardware: HardwareConfig

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        resolved = params.train.resolved(params.model)
        known = resolved.model_dump(include={"tokens", "sampled_softmax"})
        train = params.train.model_copy(update=known)
        return cls(model=params.model.resolved(), train=train, hardware=params.hardware)


def run(recipe: Recipe) -> None:
    """Write the plan and the workload. Trials that `lmkiln plan` has made are not repeated."""
    is_unused = "torch" not in sys.modules  # a stage that its user has edited may have used it
    from lmkiln.distributed.nodes import nodes_from_environment
    from lmkiln.hardware.isolation import forking_from_here
    from lmkiln.hardware.probe import probe
    from lmkiln.pipeline.jobs import fitted_workload, recipe_workload
    from lmkiln.tuning.tune import Tuning, stored_tuning, tune

    settings = recipe.read(Settings)
    with forking_from_here(is_unused):
        if (teacher := paths.BASE / paths.TEACHER).exists():
            from lmkiln.data.tokenizer.tokenizers import load_tokenizer
            from lmkiln.training.objectives.distillation import require_teachable

            tokenizer = load_tokenizer(paths.TOKENIZER)
            require_teachable("train.teacher", teacher, tokenizer, settings.model.context)
        if settings.train.tokens:
            work = (fitted_workload(recipe), settings.hardware, probe())
            nodes = nodes_from_environment().count
            tuning = stored_tuning(paths.PLANNED, *work, nodes) or tune(*work, nodes=nodes)
        else:
            machine, problem = probe().machine.fingerprint, "train.tokens is 0."
            tuning = Tuning(fingerprint=machine, request="", plan=None, problem=problem, trials=[])
    tuning.write(paths.PLAN)
    paths.PLANNED.unlink(missing_ok=True)
    recipe_workload(recipe).write(paths.WORKLOAD)
