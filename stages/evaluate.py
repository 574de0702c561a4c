"""Score the model, and any chat model, on the validation text and the tasks."""

from lmkiln.stage import Recipe, evaluate, paths, read_tasks, run_stage


def main() -> None:
    config = Recipe("evaluate").section("eval")
    limit = None if config.limit == "all" else config.limit
    tasks = {name: task.first(limit) for name, task in read_tasks(paths.TASKS).items()}
    evaluate(paths.MODEL, paths.VAL_SHARDS, tasks, paths.EVAL_METRICS, chat=paths.CHAT)


if __name__ == "__main__":
    run_stage(main)
