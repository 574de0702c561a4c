"""Student's t intervals for the difference between two means."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean, variance


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float  # the standard error
    freedom: float  # degrees of freedom

    def interval(self, alpha: float) -> tuple[float, float]:
        """Return the two-sided interval whose confidence is 1 - alpha."""
        margin = critical_t(alpha, self.freedom) * self.error
        return self.mean - margin, self.mean + margin


def paired(a: Sequence[float], b: Sequence[float], step: float) -> Estimate:
    """Estimate the mean of a - b from at least two pairs of scores, which move in `step`s."""
    gaps = [x - y for x, y in zip(a, b, strict=True)]
    spread = max(variance(gaps), 2 * _rounding(step))
    return Estimate(fmean(gaps), math.sqrt(spread / len(gaps)), len(gaps) - 1)


def welch(a: Sequence[float], b: Sequence[float], step: float) -> Estimate:
    """Estimate mean(a) - mean(b) from two independent samples, of at least two scores each."""
    u, v = (max(variance(x), _rounding(step)) / len(x) for x in (a, b))
    freedom = (u + v) ** 2 / (u**2 / (len(a) - 1) + v**2 / (len(b) - 1))
    return Estimate(fmean(a) - fmean(b), math.sqrt(u + v), freedom)


def _rounding(step: float) -> float:
    """Return the variance of rounding to `step`. Scores that happen to agree have at least that."""
    return step**2 / 12


@lru_cache
def critical_t(alpha: float, freedom: float) -> float:
    """Return the t that |T| exceeds with probability `alpha`."""
    # P(|T| > t) is I_x(freedom / 2, 1 / 2) at x = freedom / (freedom + t^2), and rises with x.
    low, high = 0.0, 1.0
    for _ in range(64):
        x = (low + high) / 2
        low, high = (x, high) if _beta(x, freedom / 2, 0.5) < alpha else (low, x)
    return math.sqrt(freedom * (1 - high) / high)


def _beta(x: float, a: float, b: float) -> float:
    """Return the regularized incomplete beta function I_x(a, b), by its hypergeometric series."""
    if mirrored := x > (a + 1) / (a + b + 2):  # there, the terms of I_(1-x)(b, a) fall faster
        x, a, b = 1 - x, b, a
    total, term, n = 0.0, 1.0, 0
    while total + term != total:
        total, term, n = total + term, term * x * (a + b + n) / (a + 1 + n), n + 1
    scale = math.lgamma(a + b) - math.lgamma(a + 1) - math.lgamma(b)
    value = total * math.exp(scale + a * math.log(x) + b * math.log1p(-x))
    return 1 - value if mirrored else value
