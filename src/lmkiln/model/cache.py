"""What the transformer keeps of a sequence, to decode it a token at a time."""

from collections import deque

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.kernels.attention import Mask, inference_attention
from lmkiln.model.shape import Shape

FIRST_CAPACITY = 256  # positions in a cache, which grows: a context may be of 128K


class KeyValueCache:
    """Attention that keeps the keys and values that it is given, and attends to all of them."""

    def __init__(self, shape: Shape, window: int | None, device: torch.device) -> None:
        self.context, self.window, self.length = shape.context, window, 0
        size = (2, 1, shape.kv_heads, min(shape.context, FIRST_CAPACITY), shape.head_size)
        self.keys, self.values = torch.empty(size, device=device)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        start, end = self.length, self.length + k.size(2)
        if end > self.keys.size(2):
            more = (0, 0, 0, min(2 * end, self.context) - self.keys.size(2))
            self.keys, self.values = F.pad(self.keys, more), F.pad(self.values, more)
        self.keys[:, :, start:end], self.values[:, :, start:end] = k, v
        self.length, allowed = end, None
        if self.window is not None:
            keys = torch.arange(end, device=q.device)
            allowed = Mask(end, self.window).allows(keys, None, keys[start:, None], keys)
        return inference_attention(q, self.keys[:, :, :end], self.values[:, :, :end], allowed)


class Cache:
    def __init__(self, shape: Shape, windows: list[int | None], device: torch.device) -> None:
        self.attends = [KeyValueCache(shape, window, device) for window in windows]
        self.length = 0
        self._last: deque[Tensor] = deque()  # in the order in which the next pass will shift

    def shift(self, x: Tensor) -> Tensor:
        """Shift a tensor, beginning with its last position in the pass before."""
        first = self._last.popleft() if self.length else torch.zeros_like(x[:, :1])
        self._last.append(x[:, -1:])
        return torch.cat((first, x[:, :-1]), dim=1)
