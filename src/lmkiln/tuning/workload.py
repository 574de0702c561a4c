"""The part of a recipe that decides its speed and memory."""

from pathlib import Path

from lmkiln.config import Config
from lmkiln.files import read_versioned, write_versioned
from lmkiln.model.config import ModelConfig, Shape
from lmkiln.training.config import OptimizerName, TrainConfig, TrainSettings

VERSION = 1


class Workload(Config):
    shape: Shape
    optimizer: OptimizerName
    batch_tokens: int
    steps: int

    @property
    def sequences(self) -> int:
        return self.batch_tokens // self.shape.context

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_tokens

    def busiest_rank(self, processes: int) -> int:
        """Sequences a step on the rank that has most."""
        return -(-self.sequences // processes)

    def settings(self) -> TrainSettings:
        """Settings for a trial. Rates do not affect speed, so the defaults serve."""
        config = TrainConfig(
            tokens=self.tokens, batch_tokens=self.batch_tokens, optimizer=self.optimizer
        )
        return config.resolved(self.shape)

    def write(self, path: Path) -> None:
        write_versioned(path, VERSION, self.model_dump())


def read_workload(path: Path) -> Workload:
    return Workload(**read_versioned(path, VERSION))


def workload_of(
    model: ModelConfig, train: TrainConfig, vocab_size: int, base: Shape | None = None
) -> Workload:
    return Workload(
        shape=model.shape(vocab_size, base=base),
        optimizer=train.optimizer,
        batch_tokens=train.batch_tokens,
        steps=train.tokens // train.batch_tokens,
    )
