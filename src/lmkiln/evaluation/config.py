"""The `eval` section of params.yaml."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from lmkiln.config import Config, Count
from lmkiln.data.task_items import Scoring, parse_sources

# These are keys beside the tasks' scores. No task's name has a space.
HELD_OUT, ANSWERS, GENERAL = "held-out replies", "held-out answers", "general text"
COMPARED, JUDGED = "before and after", "stage verdicts"  # at the top alone
START = "start"  # the model of `model.init`, in that comparison
MAIN_METRICS = ("centred_mean", "acc_norm", "acc", "loss")  # a task gives the first that it has
# What those scores take from each stage's metrics.json. The first is its headline.
HELD_OUT_METRICS = {
    "chat": {"loss": "val_loss", "count": "val_tokens"},
    "dpo": {"accuracy": "accuracy", "loss": "val_loss", "margin": "margin", "count": "val_pairs"},
    "grpo": {"reward": "reward", "reply_tokens": "reply_tokens", "count": "val_replies"},
}
HEADLINES = {stage: next(iter(own)) for stage, own in HELD_OUT_METRICS.items()}


class EvalConfig(Config):
    tasks: list[str] = []
    limit: Literal["all"] | Count = "all"
    shots: Annotated[int, Field(ge=0)] = 0
    scoring: Scoring = "harness"

    @field_validator("tasks")
    @classmethod
    def _tasks_exist(cls, tasks: list[str]) -> list[str]:
        parse_sources(tasks)
        return tasks

    @property
    def sources(self) -> dict[str, str | None]:
        return parse_sources(self.tasks)
