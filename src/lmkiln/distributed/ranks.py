"""A process's place among the ranks of a job, and the mesh that they form.

The mesh has three axes: pipeline stages, shares of the data, and parts of each layer. The pipeline
is outermost, since it sends least and so should cross the slowest link. Tensor parallelism sends
most, and is innermost.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lmkiln.errors import LmkilnError

AXES = ("pipeline", "data", "tensor")
TIMEOUT = timedelta(days=1)  # of any collective: the launcher decides when a job has hung


@dataclass(frozen=True)
class Rank:
    device: torch.device
    index: int = 0
    world_size: int = 1

    @property
    def leads(self) -> bool:
        return self.index == 0

    # These go through gloo on the CPU, so they never wait for a GPU. All ranks must call them.

    def sum(self, value: float) -> float:
        return self._add([value])[0]

    def any(self, *flags: bool) -> list[bool]:
        return [total > 0 for total in self._add(flags)]

    def gather(self, value: Any) -> list[Any]:
        """Gather every rank's value, as JSON, so that nothing from another machine is unpickled."""
        if self.world_size == 1:
            return [value]
        text = json.dumps(value).encode()
        lengths = self._add([len(text) * (n == self.index) for n in range(self.world_size)])
        values = []
        for source, length in enumerate(lengths):
            buffer = bytearray(text if source == self.index else int(length))
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), src=source)
            values.append(json.loads(buffer))
        return values

    def _add(self, values: Sequence[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        if self.world_size > 1:
            dist.all_reduce(totals)
        return totals.tolist()


@dataclass(frozen=True)
class Axis:
    """A group of ranks, and this rank's index in it."""

    index: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None  # None if they are all the ranks

    def all_reduce(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)


ONE_RANK = Axis()


@dataclass(frozen=True)
class Mesh:
    data: Axis
    stage: Axis  # the ranks that hold the same layers: the data and tensor axes together
    tensor: Axis = ONE_RANK
    pipeline: Axis = ONE_RANK
    ends: Axis = ONE_RANK  # the first stage and the last, if this rank is in either
    devices: DeviceMesh | None = None  # if there is more than a data axis

    @property
    def is_first(self) -> bool:
        return self.pipeline.index == 0

    @property
    def is_last(self) -> bool:
        return self.pipeline.index == self.pipeline.size - 1

    def along(self, axis: str) -> DeviceMesh:
        assert self.devices is not None
        return self.devices[axis]


def mesh_of(rank: Rank, tensor: int = 1, pipeline: int = 1) -> Mesh:
    """Arrange the ranks as a mesh. The data axis takes the rest. Every rank must call it."""
    if tensor == pipeline == 1:
        everyone = Axis(rank.index, rank.world_size)
        return Mesh(data=everyone, stage=everyone)
    if rank.world_size % (tensor * pipeline):
        raise LmkilnError(
            f"hardware.tensor_parallel times hardware.pipeline_parallel is {tensor * pipeline}, "
            f"which does not divide the {rank.world_size} processes."
        )
    return _connect(dist.group.WORLD, rank, tensor, pipeline)


@cache
def _connect(world: dist.ProcessGroup, rank: Rank, tensor: int, pipeline: int) -> Mesh:
    """Make the groups, once for each world. `init_device_mesh` would give them short timeouts."""
    grid = torch.arange(rank.world_size).view(pipeline, -1, tensor)

    @cache
    def group_of(members: tuple[int, ...]) -> dist.ProcessGroup:
        if len(members) == rank.world_size:
            return world
        group = cast(dist.ProcessGroup, dist.new_group(list(members), TIMEOUT))
        if rank.index in members and len(members) > 1:  # NCCL takes its memory now
            dist.all_reduce(torch.zeros(1, device=rank.device), group=group)
        return group

    def axis(rows: Tensor) -> Axis:
        """Make a group of each row, and return the one that this rank is in."""
        mine = Axis()
        for members in map(tuple, rows.flatten(0, -2).tolist()):
            group = group_of(members)
            if rank.index in members:
                mine = Axis(members.index(rank.index), len(members), group)
        return mine

    axes = {name: axis(grid.movedim(dim, -1)) for dim, name in enumerate(AXES)}
    groups = [each.group or world for each in axes.values()]
    return Mesh(
        stage=axis(grid.flatten(1)),
        ends=axis(grid[[0, -1]].movedim(0, -1)) if pipeline > 1 else Axis(),
        devices=DeviceMesh.from_group(groups, rank.device.type, grid, mesh_dim_names=AXES),
        **axes,
    )
