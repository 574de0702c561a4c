"""The model that kernels and plans are checked on: the real one, with fewer layers.

Its weights are random, because zero projections would hide errors. A user's own model is whole.
"""

import torch
from torch import Tensor

from lmkiln.distributed.layouts.limits import fewest_layers
from lmkiln.model.build import Model, build_model
from lmkiln.model.contract import disturb, is_random
from lmkiln.model.custom import CustomModel
from lmkiln.model.shape import Shape


def subject_layers(shape: Shape) -> int:
    """Return the fewest layers that use every skip, and every kind of block."""
    return 3 if shape.architecture.skips else 1 + shape.architecture.convolutions


def subject_of(shape: Shape, stages: int = 1) -> tuple[Model, Tensor]:
    """Return the model, on the CPU, and two rows of tokens that are one longer than its context."""
    if not shape.is_custom:
        layers = max(subject_layers(shape), fewest_layers(shape, stages))
        shape = shape.model_copy(update={"layers": layers, "convolution_layers": None})
    generator, model = torch.Generator().manual_seed(0), build_model(shape)
    if isinstance(model, CustomModel):
        disturb(model)
        model.train(not is_random(model))  # no two devices draw the same dropout masks
    else:
        for weight in model.parameters():
            scale = weight.size(-1) ** -0.5 if weight.ndim == 2 else 0.1
            weight.data.add_(torch.randn(weight.shape, generator=generator), alpha=scale)
    size = (2, model.shape.context + 1)
    tokens = torch.randint(model.shape.vocab_size, size, generator=generator)
    if model.shape.end_of_text is not None:
        tokens[:, model.shape.context // 3] = model.shape.end_of_text
    return model, tokens


def inputs_of(model: Model, tokens: Tensor) -> Tensor:
    """Return the rows without their last targets. A packed row gets a second conversation."""
    inputs = tokens[:, :-1].clone()
    if model.shape.packed:
        inputs[:, inputs.size(1) // 2].bitwise_not_()
    return inputs
