"""Muon: momentum, orthogonalised by Newton-Schulz iteration (Keller Jordan and others, 2024).

It takes the step of `torch.optim.Muon`, and evens it out between neurons as NorMuon does (Zichong
Li and others, 2025). It iterates in a chosen precision, takes matrices of one shape as a batch, and
shares each batch between ranks.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from lmkiln.optim.roots import orthogonalise
from lmkiln.optim.sharded import local, rows_for, whole

NEURON_BETA = 0.95
BATCH_ELEMENTS = 2**24  # bounds a rank's temporary memory in the update


class Muon:
    """With `world_size` ranks, all step together, on equal weights or on shards of them.

    `fused` gives, for a matrix that is several on top of each other, the rows of each.
    """

    def __init__(
        self,
        matrices: Iterable[Tensor],
        *,
        momentum: float,
        weight_decay: float,
        fused: Mapping[Tensor, tuple[int, ...]] | None = None,
        dtype: torch.dtype = torch.float32,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.momentum, self.weight_decay, self.dtype = momentum, weight_decay, dtype
        self.rank, self.world_size = rank, world_size
        self._parts = {matrix: (fused or {}).get(matrix, (len(matrix),)) for matrix in matrices}
        self.batches = list(_batches(self._parts, world_size))
        # A neuron is a row or a column, whichever there are more of. Every rank has all of these.
        self._powers = [
            local(batch[0]).new_zeros(len(batch), max(batch[0].shape)) for batch in self.batches
        ]
        self.state = {
            matrix: {"velocity": torch.zeros_like(matrix), "power": power}
            for batch, powers in zip(self.batches, self._powers, strict=True)
            for matrix, power in zip(batch, powers, strict=True)
        }

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for batch, powers in zip(self.batches, self._powers, strict=True):
            grads = [_gradient(matrix) for matrix in batch]
            velocities = [self.state[matrix]["velocity"] for matrix in batch]
            torch._foreach_lerp_(velocities, grads, 1 - self.momentum)
            pairs = zip(grads, velocities, strict=True)
            nesterov = (grad.lerp(velocity, self.momentum) for grad, velocity in pairs)
            stacked = torch.stack([whole(matrix.to(self.dtype)) for matrix in nesterov])
            parts = self._parts[batch[0]]
            # In fp32 and contiguous, as the batched add wants.
            updates = self._orthogonalise_together(stacked, parts).contiguous().float()
            _even_out(updates, powers)
            weights = [local(matrix) for matrix in batch]
            if self.weight_decay:
                torch._foreach_mul_(weights, 1 - lr * self.weight_decay)
            rows, columns = max(parts), batch[0].size(1)
            mine = [rows_for(matrix, update) for matrix, update in zip(batch, updates, strict=True)]
            torch._foreach_add_(weights, mine, alpha=-lr * max(1, rows / columns) ** 0.5)

    def _orthogonalise_together(self, matrices: Tensor, parts: tuple[int, ...]) -> Tensor:
        if self.world_size == 1:
            return _orthogonalise_parts(matrices, parts)
        each = -(-len(matrices) // self.world_size)
        mine = matrices[self.rank * each : (self.rank + 1) * each]
        share = matrices.new_zeros(each, *matrices.shape[1:])  # late ranks' shares are padded
        if len(mine):
            share[: len(mine)] = _orthogonalise_parts(mine, parts)
        gathered = share.new_empty(self.world_size, *share.shape)
        dist.all_gather(list(gathered.unbind()), share)
        return gathered.flatten(0, 1)[: len(matrices)]


def _orthogonalise_parts(matrices: Tensor, parts: tuple[int, ...]) -> Tensor:
    if len(set(parts)) == 1:
        return orthogonalise(matrices.reshape(-1, parts[0], matrices.size(2))).reshape_as(matrices)
    return torch.cat([orthogonalise(part) for part in matrices.split_with_sizes(parts, 1)], 1)


def _even_out(updates: Tensor, powers: Tensor) -> None:
    """Divide each neuron's step by its recent size, and keep the norm of each matrix's."""
    across = 2 if updates.size(1) >= updates.size(2) else 1
    power = updates.square().sum(across)
    scale = powers.lerp_(power, 1 - NEURON_BETA).clamp(min=1e-10).rsqrt()
    scaled = (power * scale.square()).sum(1, keepdim=True).clamp(min=1e-10)
    updates.mul_((scale * (power.sum(1, keepdim=True) / scaled).sqrt()).unsqueeze(across))


def _gradient(matrix: Tensor) -> Tensor:
    assert matrix.grad is not None
    return matrix.grad


def _batches(parts: Mapping[Tensor, tuple[int, ...]], world_size: int) -> Iterator[list[Tensor]]:
    by_shape = defaultdict(list)
    for matrix, rows in parts.items():
        by_shape[matrix.shape, rows].append(matrix)
    for (shape, _), alike in by_shape.items():
        length = world_size * max(1, BATCH_ELEMENTS // shape.numel())
        for start in range(0, len(alike), length):
            yield alike[start : start + length]
