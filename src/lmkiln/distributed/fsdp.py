"""FSDP2: each rank keeps a share of the weights, gradients and optimizer state."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lmkiln.distributed.hollow import fill_in
from lmkiln.distributed.mesh import Mesh
from lmkiln.distributed.ranks import Rank


def shard(
    model: Any,
    rank: Rank,
    dtype: torch.dtype = torch.float32,
    reduce_once: bool = False,
    mesh: Mesh | None = None,
) -> None:
    """Move the model to the device a block at a time, so that it is never there whole.

    It is sharded along the mesh's data axis, or else over all ranks. It may be hollow.
    Weights travel in `dtype`. So do gradients, unless they are reduced once a step:
    FSDP2 sums the micro-batches in the precision that it will send, and that sum needs fp32.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import (
        MixedPrecisionPolicy,
        fully_shard,
        register_fsdp_forward_method,
    )

    if mesh and mesh.devices:
        ranks = mesh.along("data")
    else:
        ranks = init_device_mesh(rank.device.type, (rank.world_size,))
    policy = MixedPrecisionPolicy(
        param_dtype=dtype,
        reduce_dtype=torch.float32 if reduce_once else dtype,
        cast_forward_inputs=False,  # the residual stream keeps its precision
    )
    for block in _blocks(model):
        fill_in(block, rank.device)
        fully_shard(block, mesh=ranks, mp_policy=policy, reshard_after_forward=not reduce_once)
    fill_in(model, rank.device)
    fully_shard(model, mesh=ranks, mp_policy=policy, reshard_after_forward=False)
    for method in ("loss", "run_stage"):  # they use the head, which `forward` does not
        if hasattr(model, method):
            register_fsdp_forward_method(model, method)


def _blocks(model: Any) -> list[Any]:
    """Leave out the placeholders for other stages' blocks."""
    return [block for block in model.blocks if not isinstance(block, torch.nn.Identity)]


def reduce_in_backward(model: Any, now: bool) -> None:
    """Say whether the next backward pass reduces the gradients and frees the gathered weights."""
    model.set_requires_gradient_sync(now)
    model.set_reshard_after_backward(now)


@contextmanager
def gathering(model: Any) -> Iterator[None]:
    """Free the gathered weights at the end, which a forward pass with no backward does not."""
    yield
    for module in (model, *_blocks(model)):
        module.reshard()
