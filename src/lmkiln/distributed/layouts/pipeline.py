"""Pipeline parallelism, on `torch.distributed.pipelining`: 1F1B to train, and GPipe to validate.

Only the residual stream and its gradient pass between stages.
Every stage reads the tokens for itself.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from lmkiln.distributed.fsdp import reduce_in_backward
from lmkiln.distributed.layouts.part import Part
from lmkiln.distributed.layouts.rounds import rounds_of
from lmkiln.kernels.loss import IGNORE
from lmkiln.model.transformer import Execution, stream_dtype

MicroBatch = tuple[Tensor, Tensor, Tensor | None]  # inputs, targets and dropout keys
VALIDATION_ROUND_PER_STAGE = 4


class _Stage(nn.Module):
    """What the schedule calls for each micro-batch.

    Given the sharded model itself, it would keep FSDP2 from freeing any weight during a round.
    """

    def __init__(self, part: Part, execution: Execution, heartbeat: Callable[[], object]) -> None:
        super().__init__()
        self.part, self.execution, self.heartbeat = part, execution, heartbeat
        self.losses: list[Tensor] = []
        self.until_reducing: int | None = None  # micro-batches, if FSDP2 reduces once a step

    def forward(self, stream: Tensor, tokens: Tensor, targets: Tensor, keys: Any = None) -> Tensor:
        self.heartbeat()
        result = self.part.run_stage(stream, tokens, targets, self.execution, keys)
        if self.part.mesh.is_last:
            self.losses.append(result.detach())
        if self.until_reducing is not None:
            self.until_reducing -= 1
            if not self.until_reducing:  # earlier micro-batches have yet to go backward
                result.register_hook(lambda _: reduce_in_backward(self.part, True))
        return result


class Pipeline:
    """Runs this rank's stage. All the stages must be given the same micro-batches."""

    def __init__(
        self,
        part: Part,
        execution: Execution,
        micro_batch: int,
        heartbeat: Callable[[], object],
        reduce_once: bool = False,
    ) -> None:
        self.part, self.micro_batch, self.reduce_once = part, micro_batch, reduce_once
        self.stages, self.stage = part.mesh.pipeline.size, _Stage(part, execution, heartbeat)
        self._training: dict[int, Schedule1F1B] = {}  # the latest, by the length of its rounds
        self._factor = 1.0

    def backward(
        self, inputs: Tensor, targets: Tensor, keys: Tensor | None, count: int, factor: float
    ) -> Tensor:
        """Add the gradient of `factor` times the summed loss, in `count` micro-batches or more.

        Returns that sum itself on the last stage, and 0 on the others.
        """
        rounds, length = rounds_of(count, self.stages)
        if length not in self._training:
            self.release()
            stage = self._new_stage()
            self._training[length] = Schedule1F1B(stage, length, self._scaled, scale_grads=False)
        self._factor = factor
        if self.reduce_once:
            reduce_in_backward(self.part, False)
            self.stage.until_reducing = rounds * length
        size = self.micro_batch
        split_keys = repeat(None) if keys is None else keys.split(size)
        batches = zip(inputs.split(size), targets.split(size), split_keys, strict=False)
        return self._run(self._training[length], batches, rounds, length).sum()

    @torch.no_grad()
    def total_loss(self, batches: Iterable[tuple[Tensor, Tensor]], count: int) -> float:
        """Sum the loss of `count` micro-batches. All stages but the last return 0."""
        rounds, length = rounds_of(count, self.stages, VALIDATION_ROUND_PER_STAGE)
        schedule, keyless = ScheduleGPipe(self._new_stage(), length), ((*b, None) for b in batches)
        self.stage.until_reducing = None
        return self._run(schedule, keyless, rounds, length).cpu().double().sum().item()

    def release(self) -> None:
        """Free the schedule's buffers, until the next step."""
        self._training.clear()

    def _scaled(self, loss: Tensor, _: Tensor) -> Tensor:
        return self._factor * loss

    def _new_stage(self) -> PipelineStage:
        """Describe what passes between the stages, so that torch need not run them to find out."""
        mesh, shape = self.part.mesh, self.part.shape
        example = partial(torch.empty, device="meta")
        tokens = example(self.micro_batch, shape.context, dtype=torch.long)
        dtype = stream_dtype(self.stage.execution.dtype)
        stream = example(*tokens.shape, shape.width, dtype=dtype, requires_grad=True)
        return PipelineStage(
            self.stage,
            mesh.pipeline.index,
            self.stages,
            self.part.device,
            input_args=(tokens if mesh.is_first else stream,),
            output_args=(example((), requires_grad=True) if mesh.is_last else stream,),
            group=mesh.pipeline.group,
        )

    def _run(
        self, schedule: Any, batches: Iterable[MicroBatch], rounds: int, length: int
    ) -> Tensor:
        self.stage.losses = [torch.zeros((), device=self.part.device)]
        padded = self._padded(batches)
        for _ in range(rounds):
            tokens, targets, keys = zip(*islice(padded, length), strict=True)
            given = {"tokens": torch.cat(tokens), "targets": torch.cat(targets)}
            if self.part.shape.dropout and keys[0] is not None:
                given["keys"] = torch.cat(keys)
            first = [given["tokens"]] if self.part.mesh.is_first else []
            schedule.step(*first, target=given["targets"], return_outputs=False, **given)
        return torch.stack(self.stage.losses)

    def _padded(self, batches: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
        """Yield whole micro-batches without end, padding with unscored sequences."""
        none = torch.zeros(0, self.part.shape.context, dtype=torch.long, device=self.part.device)
        for inputs, targets, keys in chain(batches, repeat((none, none, none[:, 0]))):
            rows = (0, self.micro_batch - len(inputs))
            keys = None if keys is None else F.pad(keys, rows)
            yield F.pad(inputs, (0, 0, *rows)), F.pad(targets, (0, 0, *rows), value=IGNORE), keys
