"""All gradients in one buffer: one operation clears, sums across ranks, measures or clips them."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

ROW = 1024  # each gradient starts on a row, which keeps it aligned for fused kernels


class Gradients:
    """Makes each parameter's `.grad` a view of one buffer, which autograd adds into."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        tensors = list(parameters)
        rows = [-(-tensor.numel() // ROW) for tensor in tensors]
        self.buffer = tensors[0].new_zeros(sum(rows) + 1, ROW)
        self.values = self.buffer[:-1]
        self.loss = self.buffer[-1, 0]  # rides along, so that a step needs one all-reduce
        for tensor, part in zip(tensors, self.values.split(rows), strict=True):
            tensor.grad = part.flatten()[: tensor.numel()].view_as(tensor)

    def tensors(self) -> list[Tensor]:
        return [self.buffer]

    def clear(self) -> None:
        self.buffer.zero_()

    def sum_over_ranks(self) -> None:
        dist.all_reduce(self.buffer)

    def loss_and_norm(self) -> tuple[float, float]:
        """The step's only wait for the device."""
        # By rows first: one running fp32 sum of 100M squares loses digits on a CPU.
        norm = torch.linalg.vector_norm(self.values, dim=1).square().sum().sqrt()
        loss, total = torch.stack((self.loss, norm)).tolist()
        return loss, total

    def scale(self, factor: float) -> None:
        if factor != 1:
            self.values.mul_(factor)
