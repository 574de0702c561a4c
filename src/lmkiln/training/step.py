"""One training step. The loop runs it, and tuning times and checks this very code."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.console import warn
from lmkiln.data.batches import Batch, count_windows, validation_batches
from lmkiln.data.order import share
from lmkiln.data.shards import TokenStream
from lmkiln.errors import LmkilnError
from lmkiln.hardware.memory import is_out_of_memory
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.ranks import DTYPES, Rank
from lmkiln.kernels.loss import IGNORE
from lmkiln.model.scoring import total_loss
from lmkiln.model.transformer import Execution, Transformer
from lmkiln.optim.gradients import Gradients
from lmkiln.optim.sharded import ShardedGradients
from lmkiln.training.config import TrainSettings
from lmkiln.training.execution import execution_of
from lmkiln.training.optimizer import Optimizer
from lmkiln.training.sharding import shard

T = TypeVar("T")


@dataclass
class LossScale:
    """Keeps fp16 gradients in range. At any other precision it stays 1."""

    enabled: bool
    value: float
    good_steps: int = 0

    def lower(self) -> bool:
        """Halve it after an overflow, or return False if that cannot be the cure."""
        if not self.enabled or self.value <= 1:
            return False
        self.value, self.good_steps = self.value / 2, 0
        return True

    def count_good_step(self) -> None:
        self.good_steps += self.enabled
        if self.good_steps == 500:
            self.value, self.good_steps = self.value * 2, 0


class Trainer:
    """One rank's model, gradients and optimizer."""

    def __init__(
        self,
        model: Transformer,
        settings: TrainSettings,
        plan: Plan,
        rank: Rank,
        heartbeat: Callable[[], object] = lambda: None,
    ) -> None:
        self.model, self.settings, self.plan, self.rank = model, settings, plan, rank
        self.heartbeat = heartbeat  # called for each micro-batch, to show that work goes on
        self.execution = execution_of(plan, model.shape.context, rank.device)
        self.gradients: Gradients | ShardedGradients
        if plan.shard:
            shard(model, rank)
            self.gradients = ShardedGradients(model.trained_weights().values())
        else:
            self.gradients = Gradients(model.to(rank.device).trained_weights().values())
        self.optimizer = Optimizer(model, settings, DTYPES[plan.precision], rank)
        fp16 = plan.precision == "fp16"
        self.loss_scale = LossScale(fp16, 2.0**16 if fp16 else 1.0)

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""
        trained = self.model.trained_weights().items()
        return {
            f"model.{name}": weight.detach() for name, weight in trained
        } | self.optimizer.state()

    def backward(self, inputs: Tensor, targets: Tensor) -> tuple[float, float]:
        """Find the gradient of the step's mean loss, given this rank's share of its sequences.

        Returns that loss and the gradient's norm, which are the same on every rank.
        """
        while True:
            self._within_memory(lambda: self.accumulate(inputs, targets, last=True))
            if self.rank.world_size > 1:
                self.gradients.sum_over_ranks()
            self.gradients.scale(1 / self.loss_scale.value)
            loss, norm = self.gradients.loss_and_norm()
            # An fp16 overflow repeats the step. To skip it would let the plan change the result.
            if math.isfinite(norm) or not self.loss_scale.lower():
                return loss, norm

    def accumulate(self, inputs: Tensor, targets: Tensor, *, last: bool = False) -> None:
        """This rank's part of the gradient. It never waits for the device.

        With `last`, the ranks begin to add their parts while the last backward pass still runs.
        """
        size, batch_tokens = self.plan.micro_batch, self.settings.batch_tokens
        batches = zip(inputs.split(size), targets.split(size), strict=True)
        self.gradients.clear()
        for index, (x, y) in enumerate(self._in_step(batches, len(inputs)), start=1):
            if self.plan.compile:  # a short last micro-batch would be compiled anew
                padding = (0, 0, 0, size - len(x))
                x, y = F.pad(x, padding), F.pad(y, padding, value=IGNORE)
            loss = self.model.loss(x, y, self.execution) / batch_tokens
            self.gradients.loss += loss.detach()
            self.gradients.final = last and self.rank.world_size > 1 and index * size >= len(inputs)
            (loss * self.loss_scale.value).backward()

    def _in_step(self, batches: Iterable[Batch], sequences: int) -> Iterator[Batch]:
        """Sharded ranks lend each other weights, so one with fewer batches runs unscored ones."""
        if self.plan.shard:
            counts = [-(-n // self.plan.micro_batch) for n in self.rank.gather(sequences)]
            zeros = torch.zeros(
                1, self.model.shape.context, dtype=torch.long, device=self.rank.device
            )
            batches = chain(
                batches, [(zeros, zeros + IGNORE)] * (max(counts) - counts[self.rank.index])
            )
        for batch in batches:
            self.heartbeat()
            yield batch

    def update(self, norm: float, lr_factor: float) -> None:
        if 0 < self.settings.clip < norm:
            self.gradients.scale(self.settings.clip / norm)
        self.optimizer.step(lr_factor)
        self.loss_scale.count_good_step()

    def validate(self, stream: TokenStream) -> float:
        """The mean loss over all of the stream, which the ranks share."""
        context, rank = self.model.shape.context, self.rank
        windows = share(count_windows(stream, context), rank.index, rank.world_size)
        uncompiled = Execution(self.execution.dtype, self.execution.attention)

        def score() -> float:
            size = self.plan.micro_batch
            batches = validation_batches(stream, context, windows, size, rank.device)
            return total_loss(self.model, self._in_step(batches, len(windows)), uncompiled)

        return rank.sum(self._within_memory(score)) / (len(stream) - 1)

    def _within_memory(self, work: Callable[[], T]) -> T:
        """Repeat work that runs out of memory on a leaner plan. Other ranks need not know.

        Ranks that are sharded, or have begun to add their gradients, cannot part ways. There the
        launcher restarts them all on a leaner plan.
        """
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if self.gradients.in_lockstep or not is_out_of_memory(error):
                    raise
            # Past the handler, whose traceback held the failed attempt's tensors.
            self.on_out_of_memory()

    def on_out_of_memory(self) -> None:
        if (leaner := self.plan.leaner()) is None:
            raise LmkilnError(
                "Out of memory with one sequence at a time and recomputation. Stop what else "
                "uses the device, or lower model.context, model.width or model.layers."
            )
        warn(f"Rank {self.rank.index} ran out of memory, and goes on with: {leaner}.")
        self.plan = leaner
        self.execution = execution_of(leaner, self.model.shape.context, self.rank.device)
        if self.rank.device.type == "cuda":
            torch.cuda.empty_cache()
