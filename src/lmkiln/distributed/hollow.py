"""A hollow model has matrices that take no memory, so that a rank can build one of any size.

The rank then fills in only its own part. The meta device would do the same, and lose the gains and
buffers that constructors compute.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Hollow(TorchFunctionMode):
    """Within it, `torch.zeros(rows, columns)` is one zero, expanded."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is torch.zeros and len(arguments) == 2:
            return hollow_zeros(arguments)
        return function(*arguments, **keywords or {})


def hollow_zeros(shape: Sequence[int]) -> Tensor:
    return torch.zeros(()).expand(*shape)


def is_hollow(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())


def fill_in(module: nn.Module, device: torch.device) -> None:
    """Give each hollow weight memory of its own on the device, which holds zeros."""
    for owner in module.modules():
        for name, weight in list(owner.named_parameters(recurse=False)):
            if is_hollow(weight):
                zeros = torch.zeros(weight.shape, device=device)
                setattr(owner, name, nn.Parameter(zeros, weight.requires_grad))
