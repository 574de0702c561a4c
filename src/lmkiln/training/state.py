"""Move a trainer's tensors between the ranks' devices and whole copies on rank 0's CPU."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from lmkiln.distributed.dtensor import local, rows_for, whole
from lmkiln.distributed.ranks import Rank

Tensors = dict[str, Tensor]


def empty_whole(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype)


def gather(live: Mapping[str, Tensor], rank: Rank) -> Tensors:
    """Return copies on rank 0, and nothing on the others. Every rank must call it."""
    copies = {}
    for name, tensor in live.items():
        gathered = whole(tensor)
        if rank.leads:
            copies[name] = gathered.to("cpu", copy=True).contiguous()
    return copies


def scatter(copies: Mapping[str, Tensor], live: Mapping[str, Tensor], rank: Rank) -> None:
    """Overwrite the live tensors with rank 0's copies. Every rank must call it."""
    for name, tensor in live.items():
        values = copies[name] if rank.leads else empty_whole(tensor)
        if rank.world_size > 1:
            dist.broadcast(values, src=0)
        local(tensor).copy_(rows_for(tensor, values))
