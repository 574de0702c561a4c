"""One training step. The loop runs it, and tuning times and checks the same code."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from typing import Any, NamedTuple, TypeVar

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
from lmkiln.distributed.data_parallel import gathering, reduce_in_backward
from lmkiln.distributed.ranks import Rank, mesh_of
from lmkiln.distributed.tensors import local, rows_for
from lmkiln.errors import LmkilnError
from lmkiln.hardware.graphs import CudaRecorder, Graphs
from lmkiln.hardware.kernels import execution_of
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import is_out_of_memory
from lmkiln.kernels.loss import IGNORE
from lmkiln.kernels.matmuls import onednn_matmuls, tf32_matmuls
from lmkiln.kernels.weights import prepared, used_rows
from lmkiln.model.protocol import Criterion, Execution, MicroBatch, Model, cross_entropy
from lmkiln.model.scorer import Pass
from lmkiln.model.shape import round_up
from lmkiln.plugins.plugin import Plugin
from lmkiln.training.config import TrainSettings
from lmkiln.training.history import Notes
from lmkiln.training.loss_scale import LossScale
from lmkiln.training.optimizer import build_optimizer
from lmkiln.training.placement import pipeline_of, place
from lmkiln.training.sampled_softmax import SampledSoftmax
from lmkiln.training.state import Heartbeat, model_state

T = TypeVar("T")


class Step(NamedTuple):
    """A rank's rows of one step."""

    inputs: Tensor
    targets: Tensor
    scored: int  # what the summed loss of all ranks is divided by
    notes: Notes = {}  # for the log


def _micro_batches(inputs: Tensor, targets: Tensor, size: int) -> Iterable[Batch]:
    return zip(inputs.split(size), targets.split(size), strict=True)


class Trainer:
    """One rank's model, gradients and optimizer.

    This rank's parts of the whole `weights` are copied into the model, once it is on the device.
    """

    def __init__(
        self,
        model: Model,
        settings: TrainSettings,
        plan: Plan,
        rank: Rank,
        heartbeat: Heartbeat = lambda: None,
        optimizer_plugin: Plugin | None = None,
        weights: Iterable[tuple[str, Tensor]] = (),
        criterion: Criterion = cross_entropy,
    ) -> None:
        self.model, self.settings, self.rank, self.heartbeat = model, settings, rank, heartbeat
        self.sampled = None
        if count := settings.candidates(model.shape):
            self.sampled = SampledSoftmax(model.shape.vocab_size, count, settings.seed, rank.device)
        self.criterion, self._optimizer_plugin = self.sampled or criterion, optimizer_plugin
        self.mesh = mesh_of(rank, plan.tensor_parallel, plan.pipeline_parallel)
        self.gradients = place(model, settings, plan, rank, self.mesh)
        self._weights, own = list(model.parameters()), dict(model.named_parameters())
        self._used_rows = [used for weight in self._weights if (used := used_rows(weight))]
        for name, values in weights:
            heartbeat()
            if name in own:
                local(own[name]).detach().copy_(rows_for(own[name], values))
        self._use(plan)
        self.pipeline = None
        if plan.pipeline_parallel > 1:
            self.pipeline = pipeline_of(model, plan, self.execution, self._criterion, heartbeat)
        self.reset_optimizer()
        fp16 = plan.precision == "fp16"
        self.loss_scale = LossScale(fp16, 2.0**16 if fp16 else 1.0)
        # The step's count of targets and its loss scale. As numbers, a graph would freeze them.
        self._scored, self._scale = torch.ones(2, device=rank.device)

    def _use(self, plan: Plan) -> None:
        model, device = self.model, self.rank.device
        self.plan, self.execution = plan, execution_of(plan, model.shape.context, device)
        # FSDP2 casts for itself, and a plan that recomputes has no memory for the casts.
        dtype, to_cast = self.execution.dtype, not (plan.shard or plan.recompute)
        weights = model.matmul_weights() if to_cast and dtype != torch.float32 else []
        self.casts = {w: torch.empty_like(w, dtype=dtype) for w in weights if w.dtype != dtype}
        self.micro_batch = round_up(plan.micro_batch, model.shape.rows_together)
        movable = self._weights if self._optimizer_plugin else []  # it may replace their memory

        def frozen_by_graphs() -> object:
            samples = self.sampled and self.sampled.is_on
            return model.python_state(), samples, [weight.data_ptr() for weight in movable]

        self.graphs = Graphs(CudaRecorder(), frozen_by_graphs) if plan.graphs else Graphs(None)

    def _criterion(self, *arguments: Any) -> Tensor:
        return self.criterion(*arguments)

    @contextmanager
    def _scoring_by(self, criterion: Criterion) -> Iterator[None]:
        before, self.criterion = self.criterion, criterion
        try:
            yield
        finally:
            self.criterion = before

    def share_of(self, count: int) -> range:
        """Return this rank's share of that many rows or records."""
        return share(count, self.mesh.data.index, self.mesh.data.size)

    @property
    def rows(self) -> range:
        """This rank's rows, in a step of the settings' size."""
        return self.share_of(self.settings.batch_tokens // self.model.shape.context)

    def reset_optimizer(self) -> None:
        self.graphs.reset()
        how = self._optimizer_plugin, self.plan.precision, self.mesh.stage
        self.optimizer = build_optimizer(self.model, self.settings, *how)

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint holds."""
        return model_state(self.model) | self.optimizer.state()

    def draw_candidates(self, step: int, targets: Tensor, *, whole: bool = False) -> None:
        """Prepare any sampled softmax for a step, unless it is to take the `whole` vocabulary."""
        if self.sampled and whole:
            self.sampled.is_on = False
        elif self.sampled:
            self.sampled.draw(step, targets, self.mesh.data, self.graphs.run)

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
        for used in self._used_rows:  # those of every rank, so that their gradients line up
            self.graphs.run(used.flag, inputs)
            self.mesh.data.all_reduce(used.flags)
            self.graphs.run(used.choose)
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
        size, scored = self.micro_batch, scored or self.settings.batch_tokens
        count, once = self._count_micro_batches(len(inputs)), self.plan.reduce_once
        batches = self._padded(_micro_batches(inputs, targets, size), dropout_keys)
        self.gradients.clear()
        with self.computing():
            if self.pipeline:
                total = self.pipeline.backward(batches, count, self.loss_scale.value / scored, once)
                self.gradients.loss += total / scored
                return
            self._scored.fill_(scored)
            self._scale.fill_(self.loss_scale.value)
            for index, batch in enumerate(islice(batches, count), start=1):
                if once:
                    reduce_in_backward(self.model, index == count)
                self.gradients.final = last and self.rank.world_size > 1 and index == count
                self._run(self._add_gradient, batch)

    def _run(self, function: Callable[..., Any], batch: MicroBatch) -> Any:
        """Run or replay it. The head's rows are counted first, since a graph cannot wait."""
        rows = self.model.head_rows(batch[1], self.execution)
        return self.graphs.run(function, *batch, rows, self.criterion)

    def _add_gradient(self, *batch: Any) -> None:
        loss = self._loss(*batch) / self._scored
        self.gradients.loss += loss.detach()
        (loss * self._scale).backward()

    def _loss(self, x: Tensor, y: Tensor, *others: Any) -> Tensor:
        return self.model.loss(x, y, self.execution, *others)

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
        """Count the micro-batches. If sharded, all ranks run as many as the busiest one."""
        most: int = max(self.rank.gather(sequences)) if self.plan.shard else sequences
        return -(-most // self.micro_batch)

    def _padded(self, batches: Iterable[Batch], keys: Tensor | None = None) -> Iterator[MicroBatch]:
        """Yield the micro-batches, padded if shapes are fixed, and then unscored ones for ever."""
        size, is_fixed = self.micro_batch, self.plan.has_fixed_shapes or self.pipeline
        empty = torch.empty(0, self.model.shape.context, dtype=torch.long, device=self.rank.device)
        for index, (x, y) in enumerate(chain(batches, repeat((empty, empty)))):
            self.heartbeat()
            spare = 0, 0, 0, self.model.shape.rows_together * (not len(x))
            if is_fixed:
                spare = 0, empty.size(1) - x.size(1), 0, size - len(x)
            if any(spare):
                x, y = F.pad(x, spare), F.pad(y, spare, value=IGNORE)
            own = None if keys is None else keys[index * size :][:size]
            own = None if own is None else F.pad(own, (0, len(x) - len(own)))
            yield (x, y, own) if self.plan.graphs else (x.contiguous(), y.contiguous(), own)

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
        """Return the cross-entropy on every `stride`th window of a stream. The ranks share them."""
        context, rank = self.model.shape.context, self.rank
        scored = range(0, count_windows(stream, context), stride)
        mine = self.share_of(len(scored))
        windows = scored[mine.start : mine.stop]
        batches = partial(validation_batches, stream, context, windows, device=rank.device)
        with self._scoring_by(cross_entropy):
            return self._total_loss(batches, len(windows)) / count_targets(stream, context, stride)

    def score(self, inputs: Tensor, targets: Tensor, scored: int | None = None) -> float:
        """Return a step's mean loss, given this rank's share. The gradients stay as they are."""
        batches = partial(_micro_batches, inputs, targets)
        return self._total_loss(batches, len(inputs)) / (scored or self.settings.batch_tokens)

    def target_losses(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return each target's cross-entropy, on the CPU, given this rank's share of some rows.

        Of the ranks that compute a row together, all but one return zeros.
        """
        found: list[Tensor] = []

        def batches(size: int) -> Iterable[Batch]:
            found.clear()  # it may start again, on a smaller plan
            return _micro_batches(inputs, targets, size)

        def noting(model: Model, passed: Pass, execution: Execution) -> Tensor:
            found.append(model.scorer(execution).target_losses(passed)[:, : inputs.size(1)])
            return found[-1].sum()

        with self._scoring_by(noting):
            self._total_loss(batches, len(inputs), replayed=False)
        if not found or self.mesh.tensor.index:
            return torch.zeros(inputs.shape)
        return torch.cat(found)[: len(inputs)].cpu()

    def _total_loss(
        self, batches: Callable[[int], Iterable[Batch]], sequences: int, *, replayed: bool = True
    ) -> float:
        def score() -> float:
            count = self._count_micro_batches(sequences)
            padded = self._padded(batches(self.micro_batch))
            with torch.no_grad(), self.computing():
                if self.pipeline:
                    losses = self.pipeline.losses(padded, count)
                elif replayed:
                    losses = [self._run(self._loss, batch) for batch in islice(padded, count)]
                else:
                    losses = [self._loss(*x, None, self.criterion) for x in islice(padded, count)]
                return torch.stack(losses).cpu().double().sum().item() if losses else 0.0

        return self.rank.sum(self._within_memory(score)) / self.mesh.tensor.size

    def _within_memory(self, work: Callable[[], T]) -> T:
        """Repeat work that runs out of memory on a smaller plan, without telling the other ranks.

        If the ranks divide the model, or have begun to add their gradients, they must all run the
        same collectives. Then this raises, and the launcher restarts them all on a smaller plan.
        """
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if self.gradients.in_lockstep or not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the failed attempt's tensors.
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
        self._use(smaller)
        if self.rank.device.type == "cuda":
            torch.cuda.empty_cache()
