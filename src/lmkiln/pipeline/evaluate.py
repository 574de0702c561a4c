"""Score the model, and each tuned model, on the validation text and the tasks."""

from lmkiln.evaluation.config import EvalConfig
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.workspace import paths


class Settings(StageSettings):
    eval: EvalConfig


def run(recipe: Recipe) -> None:
    from lmkiln.data.task_items import read_tasks
    from lmkiln.evaluation.stage import evaluate

    config = recipe.read(Settings).eval
    limit = None if config.limit == "all" else config.limit
    tasks = {name: task.first(limit) for name, task in read_tasks(paths.TASKS).items()}
    evaluate(
        paths.MODEL, paths.VAL_SHARDS, tasks, paths.EVAL_METRICS, chat=paths.CHAT, base=paths.BASE
    )
