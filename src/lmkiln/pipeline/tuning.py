"""The tune stage: the plan for this machine and a recipe's workload."""

import sys
from contextlib import suppress
from typing import Any

from lmkiln.console import detail
from lmkiln.data.shards.format import stored_lengths
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.nodes import nodes_from_environment
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned
from lmkiln.hardware.machine import Probe
from lmkiln.hardware.plan import HardwareConfig, Plan
from lmkiln.hardware.probe import probe
from lmkiln.model.shape import base_shape
from lmkiln.recipe.reading import Recipe
from lmkiln.training.job import MultiNodePlan
from lmkiln.tuning.workload import Workload, request_hash, workload_of
from lmkiln.workspace import paths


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
    is_unused = "torch" not in sys.modules  # a stage that its user has edited may have used it
    from lmkiln.hardware.isolation import forking_from_here
    from lmkiln.tuning.tune import Tuning, stored_tuning, tune

    with forking_from_here(is_unused):
        if recipe.settings["train"]["tokens"]:
            work = (fitted_workload(recipe), recipe.section("hardware"), probe())
            nodes = nodes_from_environment().count
            tuning = stored_tuning(paths.PLANNED, *work, nodes) or tune(*work, nodes=nodes)
        else:
            machine, problem = probe().machine.fingerprint, "train.tokens is 0."
            tuning = Tuning(fingerprint=machine, request="", plan=None, problem=problem, trials=[])
    tuning.write(paths.PLAN)
    paths.PLANNED.unlink(missing_ok=True)
    recipe_workload(recipe).write(paths.WORKLOAD)


def current_plan(
    workload: Workload, pins: HardwareConfig, here: Probe, nodes: int
) -> tuple[Plan, list[dict[str, Any]], list[MultiNodePlan]]:
    """Return the plan, its trials and its layouts over several nodes.

    The tuner, which imports torch, is called only if plan.json has no plan for this work here.
    """
    with suppress(LmkilnError):
        stored = read_versioned(paths.PLAN, 1)
        made_for = here.machine.fingerprint, request_hash(workload, pins, nodes)
        if stored["device"] and (stored["fingerprint"], stored["request"]) == made_for:
            detail(f"Using the trials in {paths.PLAN}.")
            plan = Plan(**{key: stored[key] for key in Plan.model_fields if key in stored})
            return plan, stored["trials"], [MultiNodePlan(**x) for x in stored.get("spreads", [])]
    from lmkiln.tuning.tune import current_tuning

    tuning = current_tuning(paths.PLAN, workload, pins, here, nodes)
    return tuning.require_plan(), [x.model_dump() for x in tuning.trials], tuning.spreads
