"""Muon: momentum, orthogonalised by Newton-Schulz iteration (Keller Jordan and others, 2024).

It takes the step of `torch.optim.Muon`, and evens it out between neurons as NorMuon does (Zichong
Li and others, 2025). It iterates in a chosen precision, takes matrices of one shape together, and
shares them between ranks.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lmkiln.distributed.ranks import ONE_RANK, Axis
from lmkiln.distributed.tensors import from_rows, local, rows_for, whole_shape, zeros_like
from lmkiln.optim.roots import orthogonalise

NEURON_BETA = 0.95
BATCH_ELEMENTS = 2**24  # for each rank; it bounds the update's temporary memory
CUDA_BATCH_ELEMENTS = 2**27  # there each batch costs a hundred launches

Stack = list[Tensor]  # matrices of one shape


def batch_elements(device_type: str, world_size: int) -> int:
    return max(world_size * BATCH_ELEMENTS, CUDA_BATCH_ELEMENTS if device_type == "cuda" else 0)


class Muon:
    """All the `ranks` must step together, on equal weights or on parts of them.

    `matrices` gives the rows of each part of a fused matrix. The parts are orthogonalised apart.
    """

    def __init__(
        self,
        matrices: Mapping[Tensor, tuple[int, ...]],
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype = torch.float32,
        ranks: Axis = ONE_RANK,
    ) -> None:
        self.momentum, self.weight_decay = momentum, weight_decay
        self.dtype, self.ranks = dtype, ranks
        self._parts = {m: parts or (whole_shape(m)[0],) for m, parts in matrices.items()}
        self.batches = list(_batches(self._parts, ranks.size))
        # A neuron is a row or a column, whichever there are more of. Every rank has all of these.
        self._powers: list[Tensor] = []
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        for stacks in self.batches:
            batch = [matrix for stack in stacks for matrix in stack]
            neurons = [max(whole_shape(matrix)) for matrix in batch]
            powers = local(batch[0]).new_zeros(len(batch), max(neurons))
            self._powers.append(powers)
            for matrix, power, count in zip(batch, powers, neurons, strict=True):
                self.state[matrix] = {"velocity": zeros_like(matrix), "power": power[:count]}

    @torch.no_grad()
    def step(self, lr: Tensor | float) -> None:
        for stacks, powers in zip(self.batches, self._powers, strict=True):
            self._step_batch(stacks, powers, lr)

    def _step_batch(self, stacks: list[Stack], powers: Tensor, lr: Tensor | float) -> None:
        updates = [self._nesterov(stack) for stack in stacks]  # each [matrices, rows, columns]
        self._orthogonalise(
            part
            for stack, update in zip(stacks, updates, strict=True)
            for part in update.split_with_sizes(self._parts[stack[0]], dim=1)
        )
        _normalise_neurons(updates, powers, lr)
        if self.weight_decay:
            weights = [local(matrix) for stack in stacks for matrix in stack]
            torch._foreach_mul_(weights, 1 - lr * self.weight_decay)
        for stack, update in zip(stacks, updates, strict=True):
            gain = max(1, max(self._parts[stack[0]]) / update.size(2)) ** 0.5
            mine = [rows_for(*pair) for pair in zip(stack, update, strict=True)]
            torch._foreach_add_(list(map(local, stack)), mine, alpha=-gain)

    def _nesterov(self, stack: Stack) -> Tensor:
        """Add the gradients to the momentum, and return it one step ahead."""
        grads = [local(matrix.grad) for matrix in stack]
        velocities = [local(self.state[matrix]["velocity"]) for matrix in stack]
        torch._foreach_lerp_(velocities, grads, 1 - self.momentum)
        ahead = torch._foreach_lerp(grads, velocities, self.momentum)
        return torch.stack([from_rows(*x, self.dtype) for x in zip(stack, ahead, strict=True)])

    def _orthogonalise(self, stacks: Iterable[Tensor]) -> None:
        """Orthogonalise in place, batching the matrices of one shape, transposed or not."""
        by_shape = defaultdict(list)
        for stack in stacks:
            wide = stack.mT if stack.size(1) > stack.size(2) else stack
            by_shape[wide.shape[1:]].append(wide)
        for shape, alike in by_shape.items():
            joined = alike[0].new_empty(sum(map(len, alike)), *shape, dtype=self.dtype)
            results = self._share_between_ranks(torch.cat(alike, out=joined))
            for stack, result in zip(alike, results.split(list(map(len, alike))), strict=True):
                stack.copy_(result)

    def _share_between_ranks(self, matrices: Tensor) -> Tensor:
        if self.ranks.size == 1:
            return orthogonalise(matrices)
        each = -(-len(matrices) // self.ranks.size)
        mine = matrices[self.ranks.index * each : (self.ranks.index + 1) * each]
        share = matrices.new_zeros(each, *matrices.shape[1:])  # late ranks' shares are padded
        if len(mine):
            share[: len(mine)] = orthogonalise(mine)
        gathered = share.new_empty(self.ranks.size, *share.shape)
        dist.all_gather(list(gathered.unbind()), share, self.ranks.group)
        return gathered.flatten(0, 1)[: len(matrices)]


def _normalise_neurons(updates: Sequence[Tensor], powers: Tensor, lr: Tensor | float) -> None:
    """Divide each neuron's step by its recent size, and multiply each matrix's norm by `lr`.

    `powers` has a row for each matrix, padded with zeros, so one calculation serves every shape.
    """
    counts = [len(update) for update in updates]
    power = torch.zeros_like(powers)
    for update, own in zip(updates, power.split(counts), strict=True):
        own[:, : max(update.shape[1:])] = torch.linalg.vector_norm(update, dim=_across(update))
    scale = powers.lerp_(power.square_(), 1 - NEURON_BETA).clamp(min=1e-10).rsqrt()
    scaled = (power * scale.square()).sum(1, keepdim=True).clamp(min=1e-10)
    scale *= lr * (power.sum(1, keepdim=True) / scaled).sqrt()
    for update, own in zip(updates, scale.split(counts), strict=True):
        update.mul_(own[:, : max(update.shape[1:])].unsqueeze(_across(update)))


def _across(stack: Tensor) -> int:
    """Return the axis along which one neuron's weights lie."""
    return 2 if stack.size(1) >= stack.size(2) else 1


def _batches(parts: Mapping[Tensor, tuple[int, ...]], world_size: int) -> Iterator[list[Stack]]:
    """Group the matrices into stacks of bounded size, each with a matrix for every rank."""
    by_shape = defaultdict(list)
    for matrix, rows in parts.items():
        by_shape[whole_shape(matrix), rows].append(matrix)
    batch: list[Stack] = []
    for (shape, _), alike in by_shape.items():
        limit = batch_elements(alike[0].device.type, world_size)
        length = world_size * max(1, limit // world_size // shape.numel())
        for start in range(0, len(alike), length):
            stack = alike[start : start + length]
            if batch and sum(len(s) * whole_shape(s[0]).numel() for s in [*batch, stack]) > limit:
                yield batch
                batch = []
            batch.append(stack)
    if batch:
        yield batch
