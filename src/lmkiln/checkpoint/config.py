"""The `checkpoint` section of params.yaml."""

from typing import Annotated

from pydantic import Field

from lmkiln.config import Config, Count, NonNegative, Positive


class CheckpointConfig(Config):
    every_seconds: NonNegative = 300
    keep: Count = 3
    final_state: bool = True
    restarts: Annotated[int, Field(ge=0)] = 3
    hang_seconds: Positive = 900
