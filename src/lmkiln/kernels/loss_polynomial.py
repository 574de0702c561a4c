"""The loss's rows for a CPU's compiler: one fused kernel, with polynomials for exp and tanh.

The compiler would call a maths library for each vector, which costs more than all the rest.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lmkiln.kernels.loss import IGNORE

COMPILER_OPTIONS: dict[str, Any] = {"cpp.enable_floating_point_contract_flag": "fast"}  # FMA
EXP_RANGE, SQUARINGS = 16.0, 5
TAYLOR = [1 / math.factorial(n) / 2 ** (SQUARINGS * n) for n in reversed(range(8))]
# Lambert's continued fraction for tanh, cut after nine terms. It reaches 1 at the limit.
NUMERATOR = (1.0, 990.0, 135135.0, 4729725.0, 34459425.0)
DENOMINATOR = (45.0, 13860.0, 945945.0, 16216200.0, 34459425.0)
TANH_LIMIT = 6.297


def polynomial_rows(
    logits: Tensor, targets: Tensor, vocab_size: int, softcap: float
) -> tuple[Tensor, Tensor]:
    """Compute what `torch_rows` does, to within 1e-4. Uncompiled, it is several times slower."""
    z, own = logits.float(), logits.gather(1, targets.clamp(min=0)[:, None]).float()
    columns = torch.arange(logits.size(1), dtype=torch.int32, device=logits.device)
    padded = vocab_size < logits.size(1)
    if softcap:
        tanh = _tanh(z * (1 / softcap))
        z, own = softcap * tanh, softcap * _tanh(own * (1 / softcap))
    if not 0 < softcap <= EXP_RANGE:  # what is clamped has a probability under 1e-13
        real = z.where(columns < vocab_size, -torch.inf) if padded else z
        offset = real.amax(1, keepdim=True) - EXP_RANGE
        z, own = (z - offset).clamp(min=-EXP_RANGE), own - offset
    weights = _exp(z).where(columns < vocab_size, 0) if padded else _exp(z)
    total, scored = weights.sum(1, keepdim=True), (targets != IGNORE).float()[:, None]
    grad = weights * (scored / total) - (columns == targets.int()[:, None]).float()
    if softcap:
        grad = grad * (1 - tanh.square())
    return ((total.log() - own) * scored)[:, 0], grad.to(logits.dtype)


def _exp(x: Tensor) -> Tensor:
    """Compute exp(x) within EXP_RANGE, as a power of exp(x / 32)."""
    y = _polynomial(x, TAYLOR)
    for _ in range(SQUARINGS):
        y = y.square()  # as y * y, each would double the time that compiling takes
    return y


def _tanh(x: Tensor) -> Tensor:
    x = x.clamp(-TANH_LIMIT, TANH_LIMIT)
    squared = x.square()
    return x * _polynomial(squared, NUMERATOR) / _polynomial(squared, DENOMINATOR)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Evaluate by Horner's rule. The highest power's coefficient comes first."""
    y = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        y = y * x + coefficient
    return y
