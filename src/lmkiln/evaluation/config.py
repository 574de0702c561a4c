"""The `eval` and `sample` sections of params.yaml."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from lmkiln.config import Config, Count, Fraction, NonNegative, Seed
from lmkiln.data.task_items import parse_sources


class EvalConfig(Config):
    tasks: list[str] = []
    limit: Literal["all"] | Count = "all"

    @field_validator("tasks")
    @classmethod
    def _tasks_exist(cls, tasks: list[str]) -> list[str]:
        parse_sources(tasks)
        return tasks

    @property
    def sources(self) -> dict[str, str | None]:
        return parse_sources(self.tasks)


class SampleConfig(Config):
    prompts: list[str] = ["The state of our Union is", "We must"]
    max_tokens: Count = 100
    temperature: NonNegative = 0.8
    top_k: Annotated[int, Field(ge=0)] = 50
    top_p: Fraction = 1.0
    seed: Seed = 0
