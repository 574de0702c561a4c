"""Move a trainer's tensors between the ranks' devices and whole copies on rank 0, one at a time.

Every rank must call each function that takes a rank, with the tensors that it has.
"""

import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lmkiln.console import warn
from lmkiln.distributed.dtensor import local, rows_for, whole, whole_shape
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.process import release_freed_memory
from lmkiln.model.build import Model, build_model, hollow_model
from lmkiln.model.layers import Linear

Tensors = dict[str, Tensor]
SPILLED_BYTES = 2**16  # a smaller tensor is not worth a file
_warn_once = cache(warn)


class Entry(NamedTuple):
    shape: list[int]  # of the whole tensor
    dtype: torch.dtype
    source: int  # the first rank that has any of it

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype)


def catalogue(live: Mapping[str, Tensor], rank: Rank) -> dict[str, Entry]:
    """List the tensors of all ranks, which differ between the stages of a pipeline."""
    mine = [(name, whole_shape(x), str(x.dtype).removeprefix("torch.")) for name, x in live.items()]
    entries: dict[str, Entry] = {}
    for source, theirs in enumerate(rank.gather(mine)):
        for name, shape, dtype in theirs:
            entries.setdefault(name, Entry(list(shape), getattr(torch, dtype), source))
    return entries


def empty_whole(tensor: Tensor) -> Tensor:
    return torch.empty(whole_shape(tensor), dtype=tensor.dtype)


def gather(
    live: Mapping[str, Tensor],
    rank: Rank,
    spill: Path | None = None,
    heartbeat: Callable[[], object] = lambda: None,
) -> Tensors:
    """Return copies on rank 0, and nothing on the others.

    With `spill`, they lie in that folder and not in memory.
    """
    copies = {}
    for name, entry in catalogue(live, rank).items():
        heartbeat()
        values = whole(live[name]) if name in live else None
        if rank.leads:
            if values is None:
                dist.recv(values := entry.empty(), src=entry.source)
            copies[name] = copy_of(values, spill)
        elif values is not None and rank.index == entry.source:
            dist.send(values.detach().cpu().contiguous(), dst=0)
    return copies


def scatter(
    copies: Mapping[str, Tensor],
    live: Mapping[str, Tensor],
    rank: Rank,
    heartbeat: Callable[[], object] = lambda: None,
) -> None:
    """Overwrite the live tensors with rank 0's copies."""
    for name, entry in catalogue(live, rank).items():
        heartbeat()
        values = copies[name].to(entry.dtype) if rank.leads else entry.empty()
        if rank.world_size > 1:
            dist.broadcast(values, src=0)
        if name in live:
            local(live[name]).copy_(rows_for(live[name], values))


def gathered_model(model: Model, rank: Rank, spill: Path) -> Model | None:
    """Return a divided model whole on rank 0, as it is to be stored: with any adapters merged."""
    weights = dict(model.named_parameters(remove_duplicate=False))  # they know how they are cut
    copies = gather(
        {name: weights.get(name, x) for name, x in model.state_dict().items()}, rank, spill
    )
    if not rank.leads:
        return None
    if model.shape.is_custom:
        (own := build_model(model.shape)).load_state_dict(copies)
        return own
    (result := hollow_model(model.shape)).load_state_dict(copies, assign=True)
    for module in result.modules():
        if isinstance(module, Linear) and module.rank:
            module.weight.detach().copy_(module.merged_weight())
            module.rank = 0
    return result


def copy_of(tensor: Tensor, spill: Path | None = None) -> Tensor:
    """Copy a tensor to the CPU's memory, or to a nameless file in `spill` that goes with it."""
    values = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if spill is None or values.nbytes < SPILLED_BYTES:
        return values
    release_freed_memory()  # or the copies before this one would add up to the model after all
    try:
        with tempfile.TemporaryFile(dir=spill) as file:
            file.write(values.flatten().view(torch.uint8).numpy().data)  # so a full disk raises
            file.flush()
            path = f"/dev/fd/{file.fileno()}"  # torch's map keeps no descriptor, unlike Python's
            return torch.from_file(path, True, values.numel(), dtype=values.dtype).view_as(values)
    except OSError as error:
        _warn_once(f"Cannot write in {spill} ({error.strerror}), so weights are kept in memory.")
        return values
