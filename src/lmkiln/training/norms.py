"""Each layer's gradient, weight and update norms, for the log."""

import math
import re
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.distributed.data_parallel import squared_norm
from lmkiln.distributed.tensors import local
from lmkiln.kernels.weights import gradient_holder
from lmkiln.training.history import finite
from lmkiln.training.step import Trainer

KINDS = ("gradient", "weight", "update")
# An update is found from a copy of the weights. Of a larger model, only so many values are copied.
COPIED_VALUES = 2**23
WHOLE_BELOW = 2**14  # values in a weight

Norms = dict[str, dict[str, float | None]]  # by kind, and then by layer


def layer_of(name: str) -> str:
    """Return `blocks.3` for a weight within it, or else the weight's first name."""
    numbered = re.match(r".*?\.\d+(?=\.|$)", name := name.removeprefix("network."))
    return numbered[0] if numbered else name.partition(".")[0]


class LayerNorms:
    """Every rank makes one before an update, while the gradients are not yet clipped."""

    def __init__(self, trainer: Trainer) -> None:
        self.rank, self.weights = trainer.rank, _counted(trainer)
        weights = self.weights.values()
        self.stride = -(-sum(local(x).numel() for x in weights) // COPIED_VALUES)
        self.gradients = [_squares(gradient_holder(x).grad, x) for x in weights]
        self.copies = [_sample(x, self.stride).clone() for x in weights]

    def after_update(self) -> Norms:
        rows = []
        for weight, gradient in zip(self.weights.values(), self.gradients, strict=True):
            change = self.copies.pop(0).sub_(_sample(weight, self.stride))
            update = change.square_().sum() * (local(weight).numel() / max(1, len(change)))
            rows.append(torch.stack((gradient, _squares(weight, weight), update)))
        own = dict(zip(self.weights, torch.stack(rows).tolist() if rows else [], strict=True))
        sums: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(len(KINDS)))
        for part in self.rank.gather(own):
            for name, squares in part.items():
                sums[layer_of(name)] += squares
        return {
            kind: {layer: finite(float(f"{x[index] ** 0.5:.4g}")) for layer, x in sums.items()}
            for index, kind in enumerate(KINDS)
        }


def _counted(trainer: Trainer) -> dict[str, Tensor]:
    """Return this rank's trained weights, but for those of which an earlier rank has a copy."""
    weights: dict[str, Tensor] = {**trainer.model.trained_weights()}
    if (counted := getattr(trainer.gradients, "counted", None)) is not None:  # of a divided model
        return {name: weights[name] for name in counted}
    return weights if trainer.plan.shard or trainer.rank.leads else {}


def _squares(values: Tensor | None, like: Tensor) -> Tensor:
    return local(like).new_zeros(()) if values is None else squared_norm([local(values).detach()])


def _sample(weight: Tensor, stride: int) -> Tensor:
    """Return evenly spaced values, at a stride that visits every column."""
    if (values := local(weight).detach()).numel() < WHOLE_BELOW:
        return values.flatten()
    while math.gcd(stride, values.size(-1)) > 1:
        stride += 1
    return values.flatten()[::stride]
