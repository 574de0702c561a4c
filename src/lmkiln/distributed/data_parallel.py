"""Data parallelism: gradients that are summed in one buffer, or a model that FSDP2 shards."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lmkiln.distributed.ranks import ONE_RANK, Axis, Mesh, Rank
from lmkiln.distributed.tensors import allocate, gradient_of, local

ROW = 1024  # each gradient starts on a row, which keeps it aligned for fused kernels
BUCKET_ROWS = 2**13  # 32 MB


def squared_norm(tensors: Iterable[Tensor]) -> Tensor:
    """Sum the squares by rows first: one running fp32 sum of 100M squares loses digits on a CPU."""
    rows = [torch.linalg.vector_norm(torch.atleast_2d(x), dim=-1).flatten() for x in tensors]
    return torch.cat(rows).square().sum()


class Gradients:
    """Makes each `.grad` a view of one buffer, so one operation clears, sums or clips them all.

    During a `final` backward pass, the buffer is summed over the ranks in buckets, from its end, as
    they fill. Every rank sends the same buckets in the same order, once a step. So the parameters
    should come in the order in which the forward pass uses them. Without `overlap`, all buckets are
    sent after that pass.
    """

    def __init__(
        self, parameters: Iterable[Tensor], ranks: Axis = ONE_RANK, overlap: bool = True
    ) -> None:
        tensors, self.ranks = list(parameters), ranks
        rows = [-(-tensor.numel() // ROW) for tensor in tensors]
        self.buffer = tensors[0].new_zeros(sum(rows) + 1, ROW)
        self.values = self.buffer[:-1]
        self.loss = self.buffer[-1, 0]  # in the buffer, so that it needs no all-reduce of its own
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
        """Whether collectives have begun, so that this rank cannot repeat its pass alone."""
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

    def __init__(self, parameters: Iterable[Tensor], ranks: Axis) -> None:
        self.final = False  # FSDP2 overlaps by itself
        self.parameters, self.ranks = list(parameters), ranks
        self.loss = local(self.parameters[0]).new_zeros(())

    def tensors(self) -> list[Tensor]:
        return [local(weight.grad) for weight in self.parameters if weight.grad is not None]

    def clear(self) -> None:
        self.loss.zero_()
        for weight in self.parameters:
            weight.grad = None

    def sum_over_ranks(self) -> None:
        for weight in self.parameters:
            gradient_of(weight)  # an unused weight gets zeros, as in `Gradients`
        self.ranks.all_reduce(self.loss)
        self.scale(self.ranks.size)

    def loss_and_norm(self) -> tuple[float, float]:
        self.ranks.all_reduce(squares := squared_norm(self.tensors()))
        loss, norm = torch.stack((self.loss, squares.sqrt())).tolist()
        return loss, norm

    def scale(self, factor: float) -> None:
        if factor != 1:
            torch._foreach_mul_(self.tensors(), factor)


def shard(model: Any, rank: Rank, mesh: Mesh, dtype: torch.dtype, reduce_once: bool) -> None:
    """Shard the model along the data axis, a block at a time so that no device holds it whole.

    Weights are sent in `dtype`. So are gradients, unless they are reduced once a step:
    FSDP2 sums the micro-batches in the precision that it will send, and that sum needs fp32.
    """
    from torch.distributed import device_mesh, fsdp  # they take a second to import

    if mesh.devices:
        ranks = mesh.along("data")
    else:
        ranks = device_mesh.init_device_mesh(rank.device.type, (rank.world_size,))
    policy = fsdp.MixedPrecisionPolicy(
        param_dtype=dtype,
        reduce_dtype=torch.float32 if reduce_once else dtype,
        cast_forward_inputs=False,  # the residual stream keeps its precision
    )
    for module in (*_blocks(model), model):
        allocate(module, rank.device)
        reshards = not reduce_once and module is not model
        fsdp.fully_shard(module, mesh=ranks, mp_policy=policy, reshard_after_forward=reshards)
    for method in ("loss", "run_stage"):  # they use the head, which `forward` does not
        if hasattr(model, method):
            fsdp.register_fsdp_forward_method(model, method)


def _blocks(model: Any) -> list[Any]:
    """Leave out the placeholders for other stages' blocks."""
    return [block for block in model.blocks if not isinstance(block, torch.nn.Identity)]


def reduce_in_backward(model: Any, now: bool) -> None:
    """Say whether the next backward pass reduces the gradients and frees the gathered weights."""
    model.set_requires_gradient_sync(now)
    model.set_reshard_after_backward(now)


@contextmanager
def gathering(model: Any) -> Iterator[None]:
    """Free the gathered weights at the end: FSDP2 frees them only in a backward pass."""
    yield
    for module in (model, *_blocks(model)):
        module.reshard()
