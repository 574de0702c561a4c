"""The `eval` and `sample` sections of params.yaml."""

from typing import Annotated

from pydantic import Field, field_validator

from lmkiln.config import Config, Count, Fraction, NonNegative, Seed


class EvalConfig(Config):
    tasks: list[str] = []

    @field_validator("tasks")
    @classmethod
    def _none_exists(cls, tasks: list[str]) -> list[str]:
        if tasks:
            raise ValueError("should be []: this version scores validation text only")
        return tasks


class SampleConfig(Config):
    prompts: list[str] = ["The state of our Union is", "We must"]
    max_tokens: Count = 100
    temperature: NonNegative = 0.8
    top_k: Annotated[int, Field(ge=0)] = 50
    top_p: Fraction = 1.0
    seed: Seed = 0
