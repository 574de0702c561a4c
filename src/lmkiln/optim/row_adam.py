"""The optimizer of a table that is too large to update whole at every step."""

import torch
from torch import Tensor

from lmkiln.distributed.tensors import cut_of, local, with_cut
from lmkiln.kernels.weights import gradient_holder, used_rows

BETA = 0.99


class RowAdam:
    """Adam with no momentum, and one second moment for each row.

    A row with no gradient keeps its values and its state. So the result is the same whether a step
    visits every row, or only those that it used.
    """

    def __init__(self, table: Tensor, lr: float) -> None:
        self.table, self.lr = table, lr
        # For each row: its mean square gradient, and the sum of that mean's weights.
        moments = with_cut(torch.zeros_like(table.detach()[:, :2].contiguous()), cut_of(table))
        self.state = {table: {"moments": moments}}

    @torch.no_grad()
    def step(self, lr_factor: Tensor | float) -> None:
        table, moments = local(self.table), local(self.state[self.table]["moments"])
        grad, used = local(gradient_holder(self.table).grad), used_rows(self.table)
        rows = used.rows if used else slice(None)
        square = torch.linalg.vector_norm(grad, dim=1, keepdim=True).square() / grad.size(1)
        seen = torch.cat((square, torch.ones_like(square)), 1)
        moments[rows] = new = moments[rows].lerp(seen, (1 - BETA) * (square > 0))
        power, weight = new.chunk(2, 1)
        scale = -self.lr * lr_factor * (weight / (power + 1e-24)).sqrt()
        if used:
            table.index_add_(0, used.rows, grad * scale)
        else:
            table.addcmul_(grad, scale)
