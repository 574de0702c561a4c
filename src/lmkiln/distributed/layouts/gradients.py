"""The gradients of a rank's part, completed and measured as those of the whole model."""

import torch
import torch.distributed as dist
from torch import Tensor

from lmkiln.distributed.dtensor import local
from lmkiln.distributed.gradients import Gradients, ShardedGradients, squared_norm
from lmkiln.distributed.layouts.part import Part
from lmkiln.distributed.layouts.tensor import PARTIAL


class PartGradients:
    """Adds the tensor and pipeline axes to the gradients of the data axis.

    No sum overlaps the backward pass: NCCL may deadlock if two groups are busy on one GPU.
    """

    in_lockstep = True

    def __init__(self, part: Part, over_data: Gradients | ShardedGradients) -> None:
        self.final = False
        self.mesh, self.over_data, self.loss = part.mesh, over_data, over_data.loss
        self.weights = part.trained_weights()
        self.uncut = [name for name in self.weights if name not in part.cuts]
        self.is_tied = part.architecture.tied_head and "embedding" in self.weights
        # Of the ranks that have the same values, the first counts them in the norm.
        copies = set(self.uncut if self.mesh.tensor.index else ())
        if self.is_tied and self.mesh.ends.index:
            copies.add("embedding")
        if self.mesh.data.index and isinstance(over_data, Gradients):
            copies.update(self.weights)
        self.counted = [name for name in self.weights if name not in copies]

    def tensors(self) -> list[Tensor]:
        return self.over_data.tensors()

    def clear(self) -> None:
        self.over_data.clear()

    def scale(self, factor: float) -> None:
        self.over_data.scale(factor)

    def sum_over_ranks(self) -> None:
        self.over_data.sum_over_ranks()
        if self.is_tied:
            self.mesh.ends.add_up(self._gradient("embedding"))
        if self.mesh.tensor.size > 1 and self.uncut:
            self._combine_uncut()

    def _combine_uncut(self) -> None:
        """Add the partial gradients. Average the rest, or rounding would let the copies drift."""
        gradients = [self._gradient(name) for name in self.uncut]
        shares = [1 if name.endswith(PARTIAL) else 1 / self.mesh.tensor.size for name in self.uncut]
        flat = torch.cat([x.flatten() for x in torch._foreach_mul(gradients, shares)])
        self.mesh.tensor.add_up(flat)
        sums = flat.split_with_sizes([gradient.numel() for gradient in gradients])
        torch._foreach_copy_(gradients, list(map(Tensor.view_as, sums, gradients)))

    def loss_and_norm(self) -> tuple[float, float]:
        totals = self.loss.new_zeros(2)
        if self.mesh.stage.index == 0:  # and only the last stage has any
            totals[0] = self.loss
        if self.counted:
            totals[1] = squared_norm([self._gradient(name) for name in self.counted])
        dist.all_reduce(totals)
        loss, squares = totals.tolist()
        return loss, squares**0.5

    def _gradient(self, name: str) -> Tensor:
        return local(self.weights[name].grad)
