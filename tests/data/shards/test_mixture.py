import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.data.shards.format import TokenStream
from lmkiln.data.shards.order import DataOrder, MixtureOrder, apportion, share

WEIGHTS = {"a": (0.7, 0.1), "b": (0.3, 0.3), "c": (0.0, 0.6)}


@pytest.fixture
def order():
    """A token's value is its source's number in thousands, and then its place."""
    streams = {name: TokenStream([1000 * n + np.arange(401)]) for n, name in enumerate(WEIGHTS)}
    return MixtureOrder({n: DataOrder(x, 4, 8, 0) for n, x in streams.items()}, WEIGHTS, 8, 50)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 999), min_size=1, max_size=8).filter(any), st.integers(0, 10**12))
def test_each_source_has_its_share_at_any_point_and_never_gives_any_back(weights, sequences):
    weights = [weight / 1000 for weight in weights]
    now, then = apportion(sequences, weights), apportion(sequences + 1, weights)
    assert sorted(np.subtract(then, now)) == [0] * (len(weights) - 1) + [1]
    shares = [weight / sum(weights) * sequences for weight in weights]
    assert now == pytest.approx(shares, abs=len(weights) / 2)


def test_final_weights_take_over_and_each_source_goes_through_its_epochs(order):
    firsts = np.concatenate([order.read(step, range(8))[:, 0] for step in range(100)])
    early, late = (np.bincount(half // 1000, minlength=3) for half in np.split(firsts, 2))
    assert (early.tolist(), late.tolist()) == ([280, 120, 0], [40, 120, 240])
    assert order.epochs(100) == {"a": 3.2, "b": 2.4, "c": 2.4}
    alone = order.orders["b"].read_sequences(range(240))[:, 0]
    assert np.array_equal(firsts[firsts // 1000 == 1], alone)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_step_is_the_same_on_any_number_of_ranks(order, ranks):
    for step in (0, 49, 50, 10**9):
        parts = [order.read(step, share(8, rank, ranks)) for rank in range(ranks)]
        assert np.array_equal(np.concatenate(parts), order.read(step, range(8)))


def test_an_extension_goes_back_to_the_first_weights_until_its_own_decay(order):
    longer = MixtureOrder(order.orders, WEIGHTS, 8, 90, [range(50, 60)])
    assert all(np.array_equal(*(x.read(n, range(8)) for x in (order, longer))) for n in range(60))
    assert [longer.drawn(8 * step)["c"] for step in (50, 60, 90, 100)] == [0, 48, 48, 96]
