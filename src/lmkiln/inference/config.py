"""The `sample` section of params.yaml, and what else is needed before torch is imported."""

from typing import Annotated, Literal

from pydantic import Field

from lmkiln.config import Auto, Config, Count, Fraction, NonNegative, Seed

Precision = Literal["auto", "fp32", "bf16", "fp16"]  # of decoding


class SampleConfig(Config):
    prompts: list[str] | Auto = "auto"
    max_tokens: Count = 100
    temperature: NonNegative = 0.8
    top_k: Annotated[int, Field(ge=0)] = 50
    top_p: Fraction = 1.0
    seed: Seed = 0
    questions: list[str] = []
