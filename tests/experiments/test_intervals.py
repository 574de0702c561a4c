"""Student's t against its tables, and the intervals against sums done by hand."""

import math

import pytest

from lmkiln.experiments.intervals import critical_t, paired, welch


@pytest.mark.parametrize(
    ("alpha", "freedom", "t"),
    [
        *((0.05, 1, 12.706), (0.05, 2, 4.303), (0.05, 4, 2.776), (0.05, 30, 2.042)),
        *((0.05, 1000, 1.962), (0.01, 5, 4.032), (0.001, 2, 31.599), (0.5, 10, 0.700)),
    ],
)
def test_critical_values_are_those_of_the_table(alpha, freedom, t):
    assert critical_t(alpha, freedom) == pytest.approx(t, abs=5e-4)


def test_a_far_tail_has_its_closed_form():
    assert critical_t(1e-7, 1) == pytest.approx(1 / math.tan(math.pi * 1e-7 / 2), rel=1e-4)


def test_the_paired_interval():
    estimate = paired([11, 22, 33], [10, 20, 30], step=0.01)  # gaps of 1, 2 and 3
    assert estimate.interval(0.05) == pytest.approx((-0.484, 4.484), abs=1e-3)


def test_welchs_interval():
    estimate = welch([1, 2, 3], [2, 6], step=0.01)  # the means' variances are 1/3 and 4
    assert (estimate.mean, estimate.error**2) == pytest.approx((-2, 13 / 3))
    assert estimate.freedom == pytest.approx((13 / 3) ** 2 / (1 / 18 + 16))
    assert 4.303 < critical_t(0.05, estimate.freedom) < 12.706
