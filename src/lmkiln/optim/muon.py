"""Muon: momentum, orthogonalised by Newton-Schulz iteration (Keller Jordan and others, 2024).

It computes what `torch.optim.Muon` does, and also iterates in a chosen precision, takes matrices
of one shape as a batch, and shares each batch between ranks.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from lmkiln.optim.sharded import local, rows_for, whole

QUINTIC = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
BATCH_ELEMENTS = 2**24  # bounds a rank's temporary memory in the update


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix of [n, rows, columns] close to 1."""
    a, b, c = QUINTIC
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT.contiguous() if tall else matrices  # the Gram matrix is on the short side
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon:
    """With `world_size` ranks, all step together, on equal weights or on shards of them."""

    def __init__(
        self,
        matrices: Iterable[Tensor],
        *,
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype = torch.float32,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.momentum, self.weight_decay, self.dtype = momentum, weight_decay, dtype
        self.rank, self.world_size = rank, world_size
        self.batches = list(_batches(matrices, world_size))
        self.velocities = {w: torch.zeros_like(w) for batch in self.batches for w in batch}

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for batch in self.batches:
            grads = [_gradient(matrix) for matrix in batch]
            velocities = [self.velocities[matrix] for matrix in batch]
            torch._foreach_lerp_(velocities, grads, 1 - self.momentum)
            pairs = zip(grads, velocities, strict=True)
            nesterov = (grad.lerp(velocity, self.momentum) for grad, velocity in pairs)
            stacked = torch.stack([whole(matrix.to(self.dtype)) for matrix in nesterov])
            # In fp32 and contiguous, as the batched add wants.
            updates = self._orthogonalise_together(stacked).contiguous().float()
            weights = [local(matrix) for matrix in batch]
            if self.weight_decay:
                torch._foreach_mul_(weights, 1 - lr * self.weight_decay)
            rows, columns = batch[0].shape
            mine = [rows_for(matrix, update) for matrix, update in zip(batch, updates, strict=True)]
            torch._foreach_add_(weights, mine, alpha=-lr * max(1, rows / columns) ** 0.5)

    def _orthogonalise_together(self, matrices: Tensor) -> Tensor:
        if self.world_size == 1:
            return orthogonalise(matrices)
        each = -(-len(matrices) // self.world_size)
        mine = matrices[self.rank * each : (self.rank + 1) * each]
        share = matrices.new_zeros(each, *matrices.shape[1:])  # late ranks' shares are padded
        if len(mine):
            share[: len(mine)] = orthogonalise(mine)
        gathered = share.new_empty(self.world_size, *share.shape)
        dist.all_gather(list(gathered.unbind()), share)
        return gathered.flatten(0, 1)[: len(matrices)]


def _gradient(matrix: Tensor) -> Tensor:
    assert matrix.grad is not None
    return matrix.grad


def _batches(matrices: Iterable[Tensor], world_size: int) -> Iterator[list[Tensor]]:
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    for shape, alike in by_shape.items():
        length = world_size * max(1, BATCH_ELEMENTS // shape.numel())
        for start in range(0, len(alike), length):
            yield alike[start : start + length]
