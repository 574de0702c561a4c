"""Weights of which a rank holds only a part, or for which it has no memory yet.

Tensor parallelism cuts a weight into pieces, which are plain tensors that carry their `Cut`. FSDP2
then gives each rank some rows of its weight or piece, as a DTensor. Importing DTensor takes a
second, so this module recognises one by its `placements`.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Cut:
    """How a weight is divided along one dimension. Each part of a fused matrix is divided alone."""

    mesh: DeviceMesh
    dim: int
    parts: tuple[int, ...]  # their lengths in the whole weight

    def piece(self, values: Tensor) -> Tensor:
        count, index = self.mesh.size(), self.mesh.get_local_rank()
        parts = values.split_with_sizes(self.parts, self.dim)
        return torch.cat([part.chunk(count, self.dim)[index] for part in parts], self.dim)

    def join(self, piece: Tensor) -> Tensor:
        lengths = [length // self.mesh.size() for length in self.parts]
        parts = stacked(piece, self.mesh).split_with_sizes(lengths, 1 + self.dim)
        return torch.cat([each for part in parts for each in part], self.dim)


def stacked(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return every rank's tensor, along a new first dimension.

    Never gather through DTensor, or in compiled code. Both use gloo's ALLGATHER_COALESCED, whose
    two threads write the last collective's name to one string without a lock. That name is long
    enough to be on the heap, which they then sometimes corrupt (torch 2.14).
    """
    gathered = tensor.new_empty(mesh.size(), *tensor.shape)
    dist.all_gather(list(gathered.unbind()), tensor.contiguous(), mesh.get_group())
    return gathered


def cut_of(tensor: Tensor) -> Cut | None:
    return getattr(tensor, "cut", None)


def with_cut(tensor: Tensor, cut: Cut | None) -> Tensor:
    """Mark a tensor as a piece. A cut weight's gradient and optimizer state are pieces too."""
    if cut:
        vars(tensor)["cut"] = cut
    return tensor


def zeros_like(weight: Tensor) -> Tensor:
    return with_cut(torch.zeros_like(weight), cut_of(weight))


def whole_shape(tensor: Tensor) -> torch.Size:
    shape = list(tensor.shape)
    if cut := cut_of(tensor):
        shape[cut.dim] = sum(cut.parts)
    return torch.Size(shape)


def whole(tensor: Any) -> Tensor:
    """Gather a divided tensor, or return a plain one. Every rank with a part of it must call."""
    return from_rows(tensor, local(tensor), tensor.dtype)


def local(tensor: Any) -> Tensor:
    """Return the part of a tensor that this rank stores, as a view."""
    result: Tensor = tensor.detach().to_local() if hasattr(tensor, "placements") else tensor
    return result


def rows_for(like: Any, values: Tensor) -> Tensor:
    """Return the part of whole `values` that corresponds to `local(like)`."""
    if cut := cut_of(like):
        values = cut.piece(values)
    if not hasattr(like, "placements"):
        return values
    each = _rows_each(like)
    start = like.device_mesh.get_local_rank() * each
    return values[start : start + each]


def from_rows(like: Any, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Invert `rows_for`, sending the parts in `dtype`. Every rank with one must call it."""
    if not hasattr(like, "placements") and not cut_of(like):
        return rows
    sent = rows.detach().to(dtype)
    if hasattr(like, "placements"):
        if missing := _rows_each(like) - len(sent):
            sent = torch.cat([sent, sent.new_zeros(missing, *sent.shape[1:])])
        sent = stacked(sent, like.device_mesh).flatten(0, 1)[: len(like)]
    return (cut.join(sent) if (cut := cut_of(like)) else sent).to(rows.dtype)


def _rows_each(sharded: Any) -> int:
    """Count the rows that FSDP2 gives a rank. The last ranks may have fewer."""
    return int(-(-len(sharded) // sharded.device_mesh.size()))


def gram(tensor: Any) -> Tensor:
    """Compute `tensor.T @ tensor` without gathering its rows. Every rank with some must call."""
    result = local(tensor).T @ local(tensor)
    if hasattr(tensor, "placements"):
        dist.all_reduce(result, group=tensor.device_mesh.get_group())
    if cut := cut_of(tensor):
        dist.all_reduce(result, group=cut.mesh.get_group())
    return result


def unallocated(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return zeros that take no memory, so that a rank can build a model of any size.

    The meta device would do the same, but lose the gains and buffers that constructors compute.
    """
    return torch.zeros((), dtype=dtype).expand(*shape)


def is_unallocated(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and not any(tensor.stride())


def allocate(module: nn.Module, device: torch.device | None = None) -> None:
    """Give each unallocated weight memory of its own, which holds zeros."""
    for owner in module.modules():
        for name, weight in list(owner.named_parameters(recurse=False)):
            if is_unallocated(weight):
                zeros = torch.zeros(weight.shape, dtype=weight.dtype, device=device)
                setattr(owner, name, nn.Parameter(zeros, weight.requires_grad))


def gradient_of(weight: Tensor) -> Tensor:
    """Return a weight's gradient, cut as the weight is. That of an unused weight is zeros."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return with_cut(weight.grad, cut_of(weight))
