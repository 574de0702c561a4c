import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.data.shards.format import TokenStream
from lmkiln.data.shards.order import DataOrder, permute, share
from lmkiln.errors import LmkilnError

STREAM = TokenStream([np.arange(1001)])  # 100 windows of 10


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 3000), st.text())
def test_a_shuffle_visits_everything_once(length, key):
    assert sorted(permute(np.arange(length, dtype=np.uint64), length, key)) == list(range(length))


def test_the_order_is_the_same_in_every_release():
    order = DataOrder(STREAM, context=10, sequences=8, seed=0)
    assert order.read(0, range(8))[:, 0].tolist() == [360, 650, 570, 950, 710, 190, 240, 460]


def test_a_step_is_the_same_however_it_is_shared_or_sharded():
    whole = DataOrder(STREAM, 10, 8, seed=3).read(12, range(8))  # it spans two epochs
    cut = DataOrder(TokenStream(np.array_split(np.arange(1001), 77)), 10, 8, seed=3)
    shares = [share(8, rank, 3) for rank in range(3)]
    assert [len(rows) for rows in shares] == [3, 3, 2]
    assert np.array_equal(np.concatenate([cut.read(12, rows) for rows in shares]), whole)
    assert (np.diff(whole) == 1).all()


def test_each_epoch_and_seed_has_its_own_order_of_all_the_data():
    def starts(seed, epoch):
        return DataOrder(STREAM, 10, 100, seed).read(epoch, range(100))[:, 0].tolist()

    orders = [starts(0, 0), starts(0, 4), starts(1, 0)]
    assert all(sorted(order) == list(range(0, 1000, 10)) for order in orders)
    assert len(set(map(tuple, orders))) == 3


def test_too_little_data_for_one_sequence_is_refused():
    with pytest.raises(LmkilnError, match=r"model\.context"):
        DataOrder(TokenStream([np.arange(10)]), 10, 1, 0)


def test_later_epochs_cut_the_text_elsewhere():
    plain, shifted = (DataOrder(STREAM, 10, 100, 0, shifted=on) for on in (False, True))
    assert np.array_equal(plain.read(0, range(100)), shifted.read(0, range(100)))
    epochs = [shifted.read(epoch, range(100)) for epoch in range(5)]
    assert [int(batch[:, 0].min()) for batch in epochs] == [0, 6, 2, 8, 4]
    assert all((np.diff(batch) == 1).all() and len(np.unique(batch)) > 990 for batch in epochs)


@pytest.mark.parametrize("drawn", [10, 40, 65])
def test_enlarged_data_keeps_the_order_so_far_and_gives_unseen_text_next(drawn):
    small = DataOrder(STREAM.head(401), 10, 1, 0)
    middle = DataOrder(STREAM.head(701), 10, 1, 0, earlier=(small, drawn))
    large = DataOrder(STREAM, 10, 1, 0, earlier=(middle, drawn + 5))
    starts = large.read_sequences(range(300))[:, 0].tolist()
    assert starts[:drawn] == small.read_sequences(range(drawn))[:, 0].tolist()
    unseen, everything = set(range(0, 1000, 10)) - set(starts[:drawn]), list(range(0, 1000, 10))
    assert set(starts[drawn:][: len(unseen)]) == unseen
    assert sorted(starts[drawn + len(unseen) :][:100]) == everything
