import pytest
import torch

from lmkiln.inference.sampling import Filters, Sampling, draw, penalties

LOGITS = torch.tensor([1.0, 4.0, 2.0, 8.0]).log()


def shares(sampling, count=20_000, ranks=None):
    own = sampling.ranks(4)
    settings = (torch.full((count,), x) for x in (sampling.temperature, sampling.top_p, own))
    filters = Filters(*settings, sampling.key + torch.arange(count))
    return (
        draw(LOGITS.expand(count, 4), filters, ranks or own).bincount(minlength=4) / count
    ).tolist()


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [1, 4, 2, 8]),
        (Sampling(0.5, top_k=2), [0, 16, 0, 64]),
        (Sampling(1e6), [1, 1, 1, 1]),
        (Sampling(0.0), [0, 0, 0, 1]),
        (Sampling(1e-300, top_p=0.9), [0, 0, 0, 1]),
        (Sampling(top_p=0.0), [0, 0, 0, 1]),
        (Sampling(top_p=0.5), [0, 0, 0, 1]),
        (Sampling(top_p=0.6), [0, 4, 0, 8]),
        (Sampling(top_p=0.9), [0, 4, 2, 8]),
        (Sampling(top_k=3, top_p=0.85), [0, 4, 0, 8]),
    ],
)
def test_draws_follow_the_filtered_distribution_whatever_other_rows_need(sampling, weights):
    found = shares(sampling)
    assert found == pytest.approx([x / sum(weights) for x in weights], abs=0.01)
    assert [x == 0 for x in found] == [x == 0 for x in weights]
    assert shares(sampling, ranks=4) == found


def test_successive_draws_and_seeds_are_independent_over_a_large_vocabulary():
    logits = -torch.arange(1, 5001.0).log().expand(2000, -1)
    one = torch.ones(2000)
    for keys in (torch.arange(2000), torch.tensor([Sampling(seed=n).key for n in range(2000)])):
        ids = draw(logits, Filters(one, one, 0 * one.long(), keys), 0)
        quarters = (logits[0].softmax(0).cumsum(0)[ids] * 4).long().clamp(max=3)
        wanted = torch.zeros(4).index_add(
            0, (logits[0].softmax(0).cumsum(0) * 4).long().clamp(max=3), logits[0].softmax(0)
        )
        pairs = (4 * quarters[1:] + quarters[:-1]).bincount() / 1999
        torch.testing.assert_close(pairs, wanted.outer(wanted).flatten(), rtol=0, atol=0.02)


def test_penalties_count_the_replys_tokens():
    assert penalties(0.5, 2, 4)([1, 3, 1]).tolist() == [0, -3, 0, -2.5]
    assert penalties(0.5, 2, 4)([]).tolist() == [0] * 4
