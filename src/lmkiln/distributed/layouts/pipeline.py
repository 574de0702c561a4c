"""Pipeline parallelism, on `torch.distributed.pipelining`: 1F1B to train, and GPipe to validate.

Only the residual stream and its gradient pass between stages.
Every stage reads the tokens for itself.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from lmkiln.distributed.data_parallel import reduce_in_backward
from lmkiln.distributed.layouts.limits import rounds_of
from lmkiln.distributed.layouts.part import Part
from lmkiln.model.protocol import MicroBatch, stream_dtype

VALIDATION_ROUND_PER_STAGE = 4


class _Stage(nn.Module):
    """What the schedule calls for each micro-batch.

    If the schedule were given the sharded model itself, FSDP2 could free no weight during a round.
    """

    def __init__(self, part: Part, run: Callable[[Tensor, MicroBatch], Tensor]) -> None:
        super().__init__()
        self.part, self.run = part, run
        self.losses: list[Tensor] = []
        self.until_reducing: int | None = None  # micro-batches, if FSDP2 reduces once a step

    def forward(self, stream: Tensor, tokens: Tensor, targets: Tensor, keys: Any = None) -> Tensor:
        result = self.run(stream, (tokens, targets, keys))
        if self.part.mesh.is_last:
            self.losses.append(result.detach())
        if self.until_reducing is not None:
            self.until_reducing -= 1
            if not self.until_reducing:  # earlier micro-batches have yet to go backward
                result.register_hook(lambda _: reduce_in_backward(self.part, True))
        return result


class Pipeline:
    """Runs this rank's stage, by calling `run` with the stream and the micro-batch.

    All stages must be given the same micro-batches: full ones, followed by padding without end.
    """

    def __init__(
        self,
        part: Part,
        run: Callable[[Tensor, MicroBatch], Tensor],
        dtype: torch.dtype,
        micro_batch: int,
    ) -> None:
        self.part, self.dtype, self.micro_batch = part, dtype, micro_batch
        self.stages, self.stage = part.mesh.pipeline.size, _Stage(part, run)
        self._training: dict[int, Schedule1F1B] = {}  # the latest, by the length of its rounds
        self._factor = 1.0

    def backward(
        self, batches: Iterator[MicroBatch], count: int, factor: float, reduce_once: bool
    ) -> Tensor:
        """Add the gradient of `factor` times the summed loss of `count` micro-batches.

        Returns that sum itself on the last stage, and 0 on the others.
        """
        rounds, length = rounds_of(count, self.stages)
        if length not in self._training:
            self.release()
            stage = self._new_stage()
            self._training[length] = Schedule1F1B(stage, length, self._scaled, scale_grads=False)
        self._factor = factor
        if reduce_once:
            reduce_in_backward(self.part, False)
            self.stage.until_reducing = rounds * length
        return torch.stack(self._run(self._training[length], batches, rounds, length)).sum()

    def losses(self, batches: Iterator[MicroBatch], count: int) -> list[Tensor]:
        """Return the losses of `count` micro-batches. All stages but the last return a 0."""
        rounds, length = rounds_of(count, self.stages, VALIDATION_ROUND_PER_STAGE)
        self.stage.until_reducing = None
        return self._run(ScheduleGPipe(self._new_stage(), length), batches, rounds, length)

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
        dtype = stream_dtype(self.dtype)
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
        self, schedule: Any, batches: Iterator[MicroBatch], rounds: int, length: int
    ) -> list[Tensor]:
        self.stage.losses = [torch.zeros((), device=self.part.device)]
        for _ in range(rounds):
            tokens, targets, keys = zip(*islice(batches, length), strict=True)
            given = {"tokens": torch.cat(tokens), "targets": torch.cat(targets)}
            if keys[0] is not None:
                given["keys"] = torch.cat(keys)
            first = [given["tokens"]] if self.part.mesh.is_first else []
            schedule.step(*first, target=given["targets"], return_outputs=False, **given)
        return self.stage.losses
