"""Dropout whose masks are a hash of the seed, the step, the sequence and the place in the model.

No random generator is involved, so every micro-batch, process count and device drops the same
values, and so does a forward pass that is recomputed.
"""

import torch
from torch import Tensor

LOW_32 = 2**32 - 1


def _hash(x: Tensor) -> Tensor:
    """Mix the low 32 bits. The factors are below 2 ** 31, so that int64 never overflows."""
    x = x & LOW_32
    x = (x ^ (x >> 16)) * 0x21F0AAAD & LOW_32
    return (x ^ (x >> 15)) * 0x735A2D97 & LOW_32


def derive(keys: Tensor, count: int) -> Tensor:
    """Return `count` unrelated numbers below 2 ** 32 for each key, along a new last axis."""
    return _hash(_hash(keys)[..., None] + torch.arange(count, device=keys.device))


def sequence_keys(seed: int, step: int, rows: range) -> Tensor:
    """Return a key for each of those sequences of a step."""
    of_step = _hash(_hash(_hash(torch.tensor(seed)) + (seed >> 32)) + step)
    return derive(of_step, rows.stop)[rows.start :]


def dropout(x: Tensor, rate: float, keys: Tensor) -> Tensor:
    """Drop values of x [batch, time, width], given a key for each sequence."""
    kept = derive(keys, x.size(1) * x.size(2)).view(x.shape) >= round(rate * 2**32)
    return x * kept / (1 - rate)
