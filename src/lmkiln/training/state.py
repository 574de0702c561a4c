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
from lmkiln.distributed.ranks import Rank
from lmkiln.distributed.tensors import cut_of, local, rows_for, whole, whole_shape, with_cut
from lmkiln.hardware.process import release_freed_memory
from lmkiln.model.protocol import Model
from lmkiln.model.store import model_from_state

Tensors = dict[str, Tensor]
Heartbeat = Callable[[], object]  # called as work gets done, so that the launcher sees no hang
SPILLED_BYTES = 2**16  # a smaller tensor is not worth a file
_warn_once = cache(warn)


class Entry(NamedTuple):
    shape: list[int]  # of the whole tensor
    dtype: torch.dtype
    source: int  # the first rank that has any of it

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype)


def model_state(model: Model) -> dict[str, Tensor]:
    """Return the model's live tensors that training changes, by their names in a checkpoint."""
    stored = model.state_dict()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    own = (model.trained_weights() | buffers).items()
    return {f"model.{name}": with_cut(x.detach(), cut_of(x)) for name, x in own}


def catalogue(live: Mapping[str, Tensor], rank: Rank) -> dict[str, Entry]:
    """List the tensors of all ranks, which differ between the stages of a pipeline."""
    mine = [(name, whole_shape(x), str(x.dtype).removeprefix("torch.")) for name, x in live.items()]
    entries: dict[str, Entry] = {}
    for source, theirs in enumerate(rank.gather(mine)):
        for name, shape, dtype in theirs:
            entries.setdefault(name, Entry(list(shape), getattr(torch, dtype), source))
    return entries


def gather(
    live: Mapping[str, Tensor],
    rank: Rank,
    spill: Path | None = None,
    heartbeat: Heartbeat = lambda: None,
) -> Tensors:
    """Return whole copies on rank 0, and nothing on the others. See `copy_of` for `spill`."""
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
    heartbeat: Heartbeat = lambda: None,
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
    """Return a divided model whole on rank 0."""
    weights = dict(model.named_parameters(remove_duplicate=False))  # only these carry their cuts
    live = {name: weights.get(name, x) for name, x in model.state_dict().items()}
    copies = gather(live, rank, spill)
    return model_from_state(model.shape, copies) if rank.leads else None


def copy_of(tensor: Tensor, spill: Path | None = None) -> Tensor:
    """Copy a tensor to the CPU's memory, or to a nameless file in `spill` that is freed with it."""
    values = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if spill is None or values.nbytes < SPILLED_BYTES:
        return values
    release_freed_memory()  # or the heap would keep the room of every earlier copy
    try:
        with tempfile.TemporaryFile(dir=spill) as file:
            file.write(values.flatten().view(torch.uint8).numpy().data)  # so a full disk raises
            file.flush()
            path = f"/dev/fd/{file.fileno()}"  # torch's map keeps no descriptor, unlike Python's
            return torch.from_file(path, True, values.numel(), dtype=values.dtype).view_as(values)
    except OSError as error:
        _warn_once(f"Cannot write in {spill} ({error.strerror}), so weights are kept in memory.")
        return values
