"""Build the model that a shape describes: the built-in transformer, or the user's own."""

from lmkiln.distributed.dtensor import whole
from lmkiln.distributed.hollow import Hollow
from lmkiln.model.custom import CustomModel
from lmkiln.model.shape import Shape
from lmkiln.model.transformer import Transformer

Model = Transformer | CustomModel


def build_model(shape: Shape, seed: int | None = None) -> Model:
    """Build it on the CPU. Without a seed, its weights are only fit to be overwritten."""
    if shape.is_custom:
        return CustomModel(shape, seed or 0)
    model = Transformer(shape)
    if seed is not None:
        model.initialise(seed)
    return model


def hollow_model(shape: Shape) -> Transformer:
    """Build a transformer whose matrices are zeros that take no memory."""
    with Hollow():
        return Transformer(shape)


def whole_model(model: Model) -> Model:
    """Gather a sharded model into a plain copy on the CPU. Every rank must call it."""
    weights = (copy := build_model(model.shape)).state_dict()
    for name, weight in model.state_dict().items():
        weights[name].copy_(whole(weight))
    return copy
