"""All gradients in one buffer: one operation clears, sums across ranks, measures or clips them."""

from collections.abc import Iterable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lmkiln.distributed.dtensor import local
from lmkiln.distributed.mesh import Axis

ROW = 1024  # each gradient starts on a row, which keeps it aligned for fused kernels
BUCKET_ROWS = 2**13  # 32 MB


def _all_ranks() -> Axis:
    return Axis(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Axis()


def squared_norm(tensors: Iterable[Tensor]) -> Tensor:
    """Sum the squares by rows first: one running fp32 sum of 100M squares loses digits on a CPU."""
    rows = [torch.linalg.vector_norm(torch.atleast_2d(x), dim=-1).flatten() for x in tensors]
    return torch.cat(rows).square().sum()


class Gradients:
    """Makes each parameter's `.grad` a view of one buffer, which autograd adds into.

    During a `final` backward pass, the buffer is summed over the ranks in buckets, from its end, as
    they fill. Every rank sends the same buckets in the same order, and each once a step. So
    the parameters should come in the order in which the forward pass uses them. Without `overlap`,
    they are all sent after it.
    """

    def __init__(
        self, parameters: Iterable[Tensor], ranks: Axis | None = None, overlap: bool = True
    ) -> None:
        tensors, self.ranks = list(parameters), ranks or _all_ranks()
        rows = [-(-tensor.numel() // ROW) for tensor in tensors]
        self.buffer = tensors[0].new_zeros(sum(rows) + 1, ROW)
        self.values = self.buffer[:-1]
        self.loss = self.buffer[-1, 0]  # rides along, so that it needs no all-reduce of its own
        for tensor, part in zip(tensors, self.values.split(rows), strict=True):
            tensor.grad = part.flatten()[: tensor.numel()].view_as(tensor)

        self.final = False
        self._buckets: list[tuple[Tensor, set[int]]] = []  # rows, and whose gradients they hold
        starts, end, members = [0, *accumulate(rows)], len(self.buffer), set()
        for index in reversed(range(len(tensors))):
            members.add(index)
            if end - starts[index] >= BUCKET_ROWS or index == 0:
                self._buckets.append((self.buffer[starts[index] : end], members))
                end, members = starts[index], set()
        self._filled: set[int] = set()
        self._sent: list[Any] = []
        if self.ranks.size > 1 and overlap:
            # Hooks on these nodes run even for a gradient that its operation has added by itself.
            self._accumulators = [get_gradient_edge(tensor).node for tensor in tensors]
            for index, node in enumerate(self._accumulators):
                node.register_hook(partial(self._on_gradient, index))

    @property
    def in_lockstep(self) -> bool:
        """Whether other ranks already count on this one's present gradients."""
        return bool(self._sent)

    def _on_gradient(self, index: int, *_: object) -> None:
        if self.final:
            self._filled.add(index)
            for bucket, members in self._buckets[len(self._sent) :]:
                if not members <= self._filled:
                    break
                self._sent.append(self._send(bucket))

    def _send(self, bucket: Tensor) -> Any:
        return dist.all_reduce(bucket, group=self.ranks.group, async_op=True)

    def tensors(self) -> list[Tensor]:
        return [self.buffer]

    def clear(self) -> None:
        self.buffer.zero_()
        self._filled.clear()

    def sum_over_ranks(self) -> None:
        unsent = self._buckets[len(self._sent) :] if self.ranks.size > 1 else []
        for work in self._sent + [self._send(bucket) for bucket, _ in unsent]:
            work.wait()
        self._sent, self.final = [], False

    def loss_and_norm(self) -> tuple[float, float]:
        """Return the loss and the gradient's norm. This is the step's only wait for the device."""
        # By rows first: one running fp32 sum of 100M squares loses digits on a CPU.
        norm = torch.linalg.vector_norm(self.values, dim=1).square().sum().sqrt()
        loss, total = torch.stack((self.loss, norm)).tolist()
        return loss, total

    def scale(self, factor: float) -> None:
        if factor != 1:
            self.values.mul_(factor)


class ShardedGradients:
    """`Gradients` for FSDP2, which has already averaged them over the ranks during backward."""

    in_lockstep = True

    def __init__(self, parameters: Iterable[Tensor], ranks: Axis | None = None) -> None:
        self.final = False  # FSDP2 overlaps by itself
        self.parameters, self.ranks = list(parameters), ranks or _all_ranks()
        self.loss = local(self.parameters[0]).new_zeros(())

    def tensors(self) -> list[Tensor]:
        return [local(weight.grad) for weight in self.parameters if weight.grad is not None]

    def clear(self) -> None:
        self.loss.zero_()
        for weight in self.parameters:
            weight.grad = None

    def sum_over_ranks(self) -> None:
        for weight in self.parameters:
            if weight.grad is None:  # unused in this step, where `Gradients` has zeros too
                weight.grad = torch.zeros_like(weight)
        self.ranks.add_up(self.loss)
        self.scale(self.ranks.size)

    def loss_and_norm(self) -> tuple[float, float]:
        self.ranks.add_up(squares := squared_norm(self.tensors()))
        loss, norm = torch.stack((self.loss, squares.sqrt())).tolist()
        return loss, norm

    def scale(self, factor: float) -> None:
        if factor != 1:
            torch._foreach_mul_(self.tensors(), factor)
