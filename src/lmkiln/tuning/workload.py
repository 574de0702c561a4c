"""The part of a recipe that decides its speed and memory."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from pydantic import Field

from lmkiln.config import Config, PluginName
from lmkiln.files import digest, write_versioned
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.model.config import ModelConfig
from lmkiln.model.shape import Shape
from lmkiln.plugins.plugin import Plugin
from lmkiln.training.config import OptimizerName, TrainConfig, TrainSettings, mean_flops

VERSION = 1


class Workload(Config):
    shape: Shape
    optimizer: OptimizerName | PluginName
    batch_tokens: int
    steps: int
    candidates: int | None = Field(default=None, exclude=True)  # of a sampled softmax
    optimizer_plugin: Plugin | None = Field(None, exclude=True, repr=False)

    @property
    def plugins(self) -> list[Plugin]:
        return [plugin for plugin in (self.shape.plugin, self.optimizer_plugin) if plugin]

    @property
    def sequences(self) -> int:
        return self.batch_tokens // self.shape.context

    @property
    def uses_muon(self) -> bool:
        return self.optimizer == "muon" and not self.shape.lora_rank  # adapters take AdamW

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_tokens

    @property
    def flops_per_token(self) -> float:
        """The mean over the run."""
        return mean_flops(self.shape, self.candidates)

    def busiest_rank(self, processes: int) -> int:
        """Return the sequences in a step on the rank that has most."""
        return -(-self.sequences // processes)

    def settings(self) -> TrainSettings:
        """Return settings for a trial. Rates do not affect speed, so the defaults serve."""
        config = TrainConfig(
            tokens=self.tokens,
            batch_tokens=self.batch_tokens,
            optimizer=self.optimizer,
            sampled_softmax=self.candidates or "none",
        )
        return config.resolved(self.shape)

    def write(self, path: Path) -> None:
        write_versioned(path, VERSION, self.model_dump())


def request_hash(workload: Workload, pins: HardwareConfig, nodes: int = 1) -> str:
    text = workload.model_dump_json() + pins.model_dump_json() + f"{nodes} nodes" * (nodes > 1)
    text += f"{workload.candidates} candidates" * bool(workload.candidates)
    text += "".join(digest([plugin.digest, plugin.custom]) for plugin in workload.plugins)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def workload_of(
    model: ModelConfig,
    train: TrainConfig,
    vocab_size: int,
    base: Shape | None = None,
    plugins: Mapping[str, Plugin] | None = None,
) -> Workload:
    shape = model.shape(vocab_size, base=base, plugins=plugins)
    if not shape.is_counted:
        from lmkiln.model.store import build_model  # imports torch

        shape = build_model(shape).shape
    return Workload(
        shape=shape,
        optimizer=train.optimizer,
        batch_tokens=train.batch_tokens,
        steps=train.tokens // train.batch_tokens,
        candidates=train.resolved(model).candidates(shape),
        optimizer_plugin=(plugins or {}).get(train.optimizer),
    )
