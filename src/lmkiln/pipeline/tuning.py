"""The tune stage: the plan for this machine and a recipe's workload."""

from lmkiln.data.shards.format import stored_lengths
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.nodes import nodes_from_environment
from lmkiln.hardware.probe import probe
from lmkiln.model.shape import base_shape
from lmkiln.pipeline.recipe.reading import Recipe
from lmkiln.pipeline.workspace import paths
from lmkiln.tuning.tune import Tuning, stored_tuning, tune
from lmkiln.tuning.workload import Workload, workload_of


def recipe_workload(recipe: Recipe) -> Workload:
    vocab_size, base = load_tokenizer(paths.TOKENIZER).vocab_size, base_shape(paths.BASE)
    model, train = recipe.section("model"), recipe.section("train")
    return workload_of(model, train, vocab_size, base, recipe.plugins())


def fitted_workload(recipe: Recipe) -> Workload:
    """Return the workload with the steps that will be taken, if the shards are here to tell.

    Those decide what is worth compiling. They are not in workload.json, which needs no shards.
    """
    workload = recipe_workload(recipe)
    if not (paths.TRAIN_SHARDS / "manifest.json").exists():
        return workload
    settings = recipe.section("train").resolved(recipe.section("model"))
    fitted = settings.fitted(stored_lengths(paths.TRAIN_SHARDS).values(), workload.shape.context)
    return workload.model_copy(update={"steps": len(fitted.segments[-1])})


def choose_plan(recipe: Recipe) -> None:
    """Write the plan and the workload. Trials that `lmkiln plan` has made are not repeated."""
    if not recipe.settings["train"]["tokens"]:
        fingerprint, problem = probe().machine.fingerprint, "train.tokens is 0."
        Tuning(fingerprint=fingerprint, request="", plan=None, problem=problem, trials=[]).write(
            paths.PLAN
        )
        recipe_workload(recipe).write(paths.WORKLOAD)
        return
    work = (fitted_workload(recipe), recipe.section("hardware"), probe())
    nodes = nodes_from_environment().count
    (stored_tuning(paths.PLANNED, *work, nodes) or tune(*work, nodes=nodes)).write(paths.PLAN)
    paths.PLANNED.unlink(missing_ok=True)
    recipe_workload(recipe).write(paths.WORKLOAD)
