"""What a user's model holds outside its tensors' values, all of which a CUDA graph would freeze."""

from collections.abc import Iterator
from inspect import isclass, ismodule, isroutine
from typing import Any

import torch
from torch import Tensor, nn

PLAIN = (bool, int, float, str, type(None))
# torch's bookkeeping. It includes `training`, which is the same whenever the same graph runs.
UNWATCHED = set(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}


def python_state(model: nn.Module, device: torch.device) -> list[Any]:
    """List every value that the model reaches, and the plain ones in its classes and files."""
    return list(_values(model, device, set()))


def _values(x: Any, device: torch.device, seen: set[int]) -> Iterator[Any]:
    if isinstance(x, PLAIN):
        yield x
    elif isinstance(x, Tensor):  # a kernel takes a tensor on the host by its value
        yield x.data_ptr(), x.device != device and x._version
    elif id(x) not in seen and not (isroutine(x) or ismodule(x) or isclass(x)):
        seen.add(id(x))
        for part in _parts(x, seen):
            yield from _values(part, device, seen)


def _parts(x: Any, seen: set[int]) -> list[Any]:
    if isinstance(x, dict | list | tuple | set):
        return [len(x), *(x.values() if isinstance(x, dict) else x)]
    parts = [value for name, value in getattr(x, "__dict__", {}).items() if name not in UNWATCHED]
    if isinstance(x, nn.Module) and id(kind := type(x)) not in seen:
        seen.add(id(kind))
        shared = *vars(kind).values(), *getattr(kind.forward, "__globals__", {}).values()
        parts += [value for value in shared if isinstance(value, PLAIN)]
    return parts
