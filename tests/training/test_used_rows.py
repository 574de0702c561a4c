"""A step that visits only the used rows of the n-gram table is the step that visits them all."""

import pytest
import torch

from lmkiln.kernels.weights import used_rows
from lmkiln.optim.row_adam import RowAdam
from tests.helpers import random_model
from tests.training.test_step import trainer_of


@pytest.mark.parametrize("packed", [None, True])
def test_the_result_is_that_of_a_whole_gradient(packed):
    model = random_model("speedrun3")
    model.shape = model.shape.model_copy(update={"packed": packed})
    sparse = trainer_of(model, micro_batch=3)
    dense = trainer_of(model, train={"batch_tokens": 4096})  # such a step could use every row
    assert len(used_rows(sparse.model.ngrams).rows) == 512 and not used_rows(dense.model.ngrams)
    for inputs, targets in torch.randint(290, 300, (3, 2, 8, 32)):
        if packed:
            inputs[:, 9].bitwise_not_()
        found, wanted = (x.backward(inputs, targets, scored=256) for x in (sparse, dense))
        assert found == pytest.approx(wanted, rel=1e-4)
        for trainer in (sparse, dense):
            trainer.update(wanted[1], 0.1)
    torch.testing.assert_close(sparse.model.ngrams, dense.model.ngrams, atol=1e-4, rtol=0)
    assert 100 < (sparse.model.ngrams != model.ngrams).any(1).sum() < 3 * 512


def test_a_row_moves_only_when_it_has_a_gradient():
    table = torch.nn.Parameter(torch.zeros(3, 2))
    optimizer = RowAdam(table, lr=0.5)
    for grad in ([[3, -3], [0, 0], [0, 0]], [[0, 0], [1e-4, 1e-4], [0, 0]]):
        table.grad = torch.tensor(grad, dtype=torch.float32)
        optimizer.step(1.0)
    torch.testing.assert_close(table.data, torch.tensor([[-0.5, 0.5], [-0.5, -0.5], [0, 0]]))
