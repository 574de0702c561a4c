"""One training step. The loop runs it, and tuning times and checks this very code."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, repeat
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.console import warn
from lmkiln.data.shards.batches import (
    Batch,
    HeldOut,
    count_targets,
    count_windows,
    validation_batches,
)
from lmkiln.data.shards.order import share
from lmkiln.distributed.dtensor import cut_of, with_cut
from lmkiln.distributed.fsdp import gathering, reduce_in_backward
from lmkiln.distributed.mesh import mesh_of
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.hardware.execution import execution_of
from lmkiln.hardware.graphs import CudaRecorder, Graphs
from lmkiln.hardware.memory import is_out_of_memory
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES
from lmkiln.kernels.loss import IGNORE
from lmkiln.kernels.onednn import onednn_matmuls
from lmkiln.kernels.tf32 import tf32_matmuls
from lmkiln.kernels.weights import prepared
from lmkiln.model.build import Model
from lmkiln.model.scoring import summed
from lmkiln.model.transformer import Transformer
from lmkiln.plugins.plugin import Plugin
from lmkiln.plugins.state import python_state
from lmkiln.training.config import TrainSettings
from lmkiln.training.optimizer import build_optimizer
from lmkiln.training.placement import pipeline_of, place

T = TypeVar("T")


@dataclass
class LossScale:
    """Keeps fp16 gradients in range. At any other precision it stays 1."""

    enabled: bool
    value: float
    good_steps: int = 0

    def lower(self) -> bool:
        """Halve the scale after an overflow, or return False if that cannot be the cure."""
        if not self.enabled or self.value <= 1:
            return False
        self.value, self.good_steps = self.value / 2, 0
        return True

    def count_good_step(self) -> None:
        self.good_steps += self.enabled
        if self.good_steps == 500:
            self.value, self.good_steps = self.value * 2, 0


def model_state(model: Model) -> dict[str, Tensor]:
    """Return the model's live tensors that training changes, by their names in a checkpoint."""
    stored = model.state_dict()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    own = (model.trained_weights() | buffers).items()
    return {f"model.{name}": with_cut(x.detach(), cut_of(x)) for name, x in own}


class Trainer:
    """One rank's model, gradients and optimizer."""

    def __init__(
        self,
        model: Model,
        settings: TrainSettings,
        plan: Plan,
        rank: Rank,
        heartbeat: Callable[[], object] = lambda: None,
        optimizer_plugin: Plugin | None = None,
    ) -> None:
        self.model, self.settings, self.rank = model, settings, rank
        self.heartbeat = heartbeat  # called for each micro-batch, to show that work goes on
        self.mesh = mesh_of(rank, plan.tensor_parallel, plan.pipeline_parallel)
        self.gradients = place(model, settings.optimizer, plan, rank, self.mesh)
        self._weights, self._optimizer_plugin = list(model.parameters()), optimizer_plugin
        self._follow(plan)
        self.pipeline = pipeline_of(model, plan, self.execution, heartbeat)
        self.reset_optimizer()
        fp16 = plan.precision == "fp16"
        self.loss_scale = LossScale(fp16, 2.0**16 if fp16 else 1.0)
        # The step's count of targets and its loss scale. As numbers, a graph would freeze them.
        self._scored, self._scale = torch.ones(2, device=rank.device)

    def _follow(self, plan: Plan) -> None:
        model, device = self.model, self.rank.device
        self.plan, self.execution = plan, execution_of(plan, model.shape.context, device)
        # FSDP2 casts for itself, and a plan that recomputes has no memory for the casts.
        dtype, to_cast = self.execution.dtype, not (plan.shard or plan.recompute)
        weights = model.matmul_weights() if to_cast and dtype != torch.float32 else []
        self.casts = {weight: torch.empty_like(weight, dtype=dtype) for weight in weights}
        if not plan.graphs:
            self.graphs = Graphs(None)
        elif model.shape.is_custom or self._optimizer_plugin:
            self.graphs = Graphs(CudaRecorder(), partial(_users_state, model, device))
        else:
            self.graphs = Graphs(CudaRecorder())

    def reset_optimizer(self) -> None:
        self.graphs.reset()
        dtype, tf32 = DTYPES[self.plan.precision], self.plan.precision != "fp32"
        self.optimizer = build_optimizer(
            self.model,
            self.settings,
            self._optimizer_plugin,
            dtype,
            self.rank,
            tf32,
            self.mesh.stage,
        )

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint holds."""
        return model_state(self.model) | self.optimizer.state()

    def backward(
        self,
        inputs: Tensor,
        targets: Tensor,
        dropout_keys: Tensor | None = None,
        scored: int | None = None,
    ) -> tuple[float, float]:
        """Find the gradient of the step's mean loss, given this rank's share of its sequences.

        `scored` counts the step's targets on all ranks, if not every token is one.
        Returns that loss and the gradient's norm, which are the same on every rank.
        """
        scale_before = replace(self.loss_scale)
        while True:
            self._within_memory(
                lambda: self.accumulate(inputs, targets, dropout_keys, last=True, scored=scored)
            )
            if self.rank.world_size > 1:
                self.gradients.sum_over_ranks()
            self.gradients.scale(1 / self.loss_scale.value)
            loss, norm = self.gradients.loss_and_norm()
            if math.isfinite(norm):
                return loss, norm
            # A gradient that overflows fp16 repeats the step at a lower scale: to skip it would let
            # the plan change the result. No scale cures a loss that is not finite.
            if not math.isfinite(loss) or not self.loss_scale.lower():
                self.loss_scale = scale_before
                return loss, norm

    def accumulate(
        self,
        inputs: Tensor,
        targets: Tensor,
        dropout_keys: Tensor | None = None,
        *,
        last: bool = False,
        scored: int | None = None,
    ) -> None:
        """Accumulate this rank's part of the gradient, without waiting for the device.

        With `last`, the ranks begin to add their parts while the last backward pass still runs.
        """
        size, scored = self.plan.micro_batch, scored or self.settings.batch_tokens
        batches = zip(inputs.split(size), targets.split(size), strict=True)
        count = self._count_micro_batches(len(inputs))
        self.gradients.clear()
        with self.computing():
            if self.pipeline:
                factor = self.loss_scale.value / scored
                total = self.pipeline.backward(inputs, targets, dropout_keys, count, factor)
                self.gradients.loss += total / scored
                return
            self._scored.fill_(scored)
            self._scale.fill_(self.loss_scale.value)
            for index, (x, y) in enumerate(self._padded(batches, count), start=1):
                if self.plan.reduce_once:
                    reduce_in_backward(self.model, index == count)
                keys = None if dropout_keys is None else dropout_keys[(index - 1) * size :][:size]
                keys = None if keys is None else F.pad(keys, (0, len(x) - len(keys)))
                self.gradients.final = last and self.rank.world_size > 1 and index == count
                self.graphs.run(self._add_gradient, x, y, self._head_rows(y), keys)

    def _add_gradient(self, *batch: Any) -> None:
        loss = self._loss(*batch) / self._scored
        self.gradients.loss += loss.detach()
        (loss * self._scale).backward()

    def _loss(
        self, inputs: Tensor, targets: Tensor, rows: int | None, dropout_keys: Tensor | None = None
    ) -> Tensor:
        if isinstance(self.model, Transformer):
            return self.model.loss(inputs, targets, self.execution, dropout_keys, rows)
        return self.model.loss(inputs, targets, self.execution)

    def _head_rows(self, targets: Tensor) -> int | None:
        if isinstance(self.model, Transformer):
            return self.model.head_rows(targets, self.execution)
        return None

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Prepare the weights and matmuls for micro-batches, until the next update."""
        if self.casts:
            self.graphs.run(self._cast_weights)
        with (
            tf32_matmuls(self.plan.precision == "tf32"),
            onednn_matmuls(self.plan.matmul == "onednn"),
            gathering(self.model) if self.plan.shard else prepared(self._weights, self.casts),
        ):
            yield

    @torch.no_grad()
    def _cast_weights(self) -> None:
        torch._foreach_copy_(list(self.casts.values()), list(self.casts))

    def _count_micro_batches(self, sequences: int) -> int:
        """Count micro-batches: if sharded, the busiest rank's, as all-gathers need every rank."""
        most: int = max(self.rank.gather(sequences)) if self.plan.shard else sequences
        return -(-most // self.plan.micro_batch)

    def _padded(self, batches: Iterable[Batch], count: int) -> Iterator[Batch]:
        """Yield `count` micro-batches, padding with unscored sequences."""
        for batch in islice(chain(batches, repeat(None)), count):
            self.heartbeat()
            x, y = batch or self._unscored()
            if self.plan.has_fixed_shapes and len(x) < self.plan.micro_batch:
                padding = (0, 0, 0, self.plan.micro_batch - len(x))
                x, y = F.pad(x, padding), F.pad(y, padding, value=IGNORE)
            yield (x, y) if self.plan.graphs else (x.contiguous(), y.contiguous())

    def _unscored(self) -> Batch:
        zeros = torch.zeros(1, self.model.shape.context, dtype=torch.long, device=self.rank.device)
        return zeros, zeros + IGNORE

    def update(self, norm: float, lr_factor: float) -> None:
        if 0 < self.settings.clip < norm:
            self.gradients.scale(self.settings.clip / norm)
        with onednn_matmuls(self.plan.matmul == "onednn"):
            self.optimizer.step(lr_factor, self.graphs.run)
        self.loss_scale.count_good_step()
        if self.plan.graphs and self.graphs.refusal:
            self.on_refused_graphs(self.graphs.refusal)

    def on_refused_graphs(self, reason: str) -> None:
        warn(f"Rank {self.rank.index} goes on without CUDA graphs: {reason}.")
        self.plan = self.plan.but(graphs=False)

    def validate(self, stream: HeldOut, stride: int = 1) -> float:
        """Return the mean loss over every `stride`th window of a stream. The ranks share them."""
        context, rank = self.model.shape.context, self.rank
        scored = range(0, count_windows(stream, context), stride)
        mine = share(len(scored), self.mesh.data.index, self.mesh.data.size)
        windows = scored[mine.start : mine.stop]

        def batches(size: int) -> Iterable[Batch]:
            return validation_batches(stream, context, windows, size, rank.device)

        return self._total_loss(batches, len(windows)) / count_targets(stream, context, stride)

    def score(self, inputs: Tensor, targets: Tensor, scored: int | None = None) -> float:
        """Return a step's mean loss, given this rank's share. The gradients stay as they are."""

        def batches(size: int) -> Iterable[Batch]:
            return zip(inputs.split(size), targets.split(size), strict=True)

        return self._total_loss(batches, len(inputs)) / (scored or self.settings.batch_tokens)

    def _total_loss(self, batches: Callable[[int], Iterable[Batch]], sequences: int) -> float:
        def score() -> float:
            count = self._count_micro_batches(sequences)
            padded = self._padded(batches(self.plan.micro_batch), count)
            with torch.no_grad(), self.computing():
                if self.pipeline:
                    return self.pipeline.total_loss(padded, count)
                run = partial(self.graphs.run, self._loss)
                return summed([run(x, y, self._head_rows(y)) for x, y in padded])

        return self.rank.sum(self._within_memory(score)) / self.mesh.tensor.size

    def _within_memory(self, work: Callable[[], T]) -> T:
        """Repeat work that runs out of memory on a smaller plan. Other ranks need not know.

        Ranks that divide the model, or have begun to add their gradients, cannot part ways. There
        the launcher restarts them all on a smaller plan.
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
        if (smaller := self.plan.with_less_memory()) is None:
            raise LmkilnError(
                "Out of memory with one sequence at a time and recomputation. Stop what else "
                "uses the device, or lower model.context, model.width or model.layers."
            )
        warn(f"Rank {self.rank.index} ran out of memory, and goes on with: {smaller}.")
        if smaller.compile:  # torch allows a function only so many shapes
            torch.compiler.reset()
        self.graphs.reset()
        self.casts.clear()
        self._follow(smaller)
        if self.rank.device.type == "cuda":
            torch.cuda.empty_cache()


def _users_state(model: Model, device: torch.device) -> object:
    """Return what a user's code may change under a graph. An optimizer may move the weights."""
    if isinstance(model, Transformer):
        return [weight.data_ptr() for weight in model.parameters()]
    return python_state(model.module, device)
