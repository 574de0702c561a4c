"""What differs when a rank has only a part of a weight.

Tensor parallelism cuts a weight into pieces, which are plain tensors that carry their `Cut`. FSDP2
then gives each rank some rows of its weight or piece, as a DTensor. That module takes a second to
import, so only the runs that divide a model import it.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Cut:
    """A weight's division along one dimension. Of a fused matrix, each part is divided alone."""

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
    """Return every rank's tensor, along a new first dimension."""
    from torch.distributed.tensor import DTensor, Shard

    return DTensor.from_local(tensor[None], mesh, [Shard(0)], run_check=False).full_tensor()


def cut_of(tensor: Tensor) -> Cut | None:
    return getattr(tensor, "cut", None)


def with_cut(tensor: Tensor, cut: Cut | None) -> Tensor:
    """Mark a tensor as a piece, as a weight's gradient and its optimizer's state are too."""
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
    piece: Tensor = tensor.full_tensor() if hasattr(tensor, "placements") else tensor
    return cut.join(piece.detach()) if (cut := cut_of(tensor)) else piece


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
    each = -(-len(values) // like.device_mesh.size())
    start = like.device_mesh.get_local_rank() * each
    return values[start : start + each]


def from_rows(like: Any, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Invert `rows_for`, sending the parts in `dtype`. Every rank with one must call it."""
    if not hasattr(like, "placements") and not cut_of(like):
        return rows
    from torch.distributed.tensor import DTensor

    sent = rows.detach().to(dtype)
    if hasattr(like, "placements"):
        layout = {"shape": like.shape, "stride": like.stride()}
        sent = DTensor.from_local(sent, like.device_mesh, like.placements, **layout)
    return whole(with_cut(sent, cut_of(like))).to(rows.dtype)


def gram(tensor: Any) -> Tensor:
    """Compute `tensor.T @ tensor` without gathering its rows. Every rank with some must call."""
    result = local(tensor).T @ local(tensor)
    if hasattr(tensor, "placements"):
        dist.all_reduce(result, group=tensor.device_mesh.get_group())
    if cut := cut_of(tensor):
        dist.all_reduce(result, group=cut.mesh.get_group())
    return result
