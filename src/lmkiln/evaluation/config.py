"""The `eval` and `sample` sections of params.yaml."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from lmkiln.config import Auto, Config, Count, Fraction, NonNegative, Seed
from lmkiln.data.task_items import Scoring, parse_sources

HELD_OUT = "held-out replies"  # among a chat model's scores; no task's name has a space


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


class SampleConfig(Config):
    prompts: list[str] | Auto = "auto"
    max_tokens: Count = 100
    temperature: NonNegative = 0.8
    top_k: Annotated[int, Field(ge=0)] = 50
    top_p: Fraction = 1.0
    seed: Seed = 0
    questions: list[str] = []
