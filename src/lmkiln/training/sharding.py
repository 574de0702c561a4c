"""FSDP2: each rank keeps a share of the weights, gradients and optimizer state."""

from lmkiln.hardware.ranks import Rank
from lmkiln.model.transformer import Transformer
from lmkiln.optim.sharded import whole


def shard(model: Transformer, rank: Rank) -> None:
    """Move the model to the device a block at a time, so that it is never there whole."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(rank.device.type, (rank.world_size,))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    register_fsdp_forward_method(model, "loss")  # it uses the head, which `forward` does not


def whole_model(model: Transformer) -> Transformer:
    """A plain copy on the CPU. Every rank must ask together."""
    copy = Transformer(model.shape)
    for name, weight in model.state_dict().items():
        copy.state_dict()[name].copy_(whole(weight))
    return copy
