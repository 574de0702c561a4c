"""Adam for the output head, in a basis where its inputs are less correlated.

Hidden states share a few strong directions, which Adam's scale for each entry cannot see: a step
along them moves every logit, and so limits the rate in all the others. With C the covariance of the
gradient's columns, both the gradient and Adam's step are multiplied by C ** -1/4.
"""

import torch
from torch import Tensor

from lmkiln.distributed.dtensor import cut_of, gram, local, with_cut
from lmkiln.kernels.tf32 import tf32_matmuls
from lmkiln.optim.adamw import AdamW
from lmkiln.optim.roots import inverse_fourth_root

DAMPING = 0.03
REFRESH_STEPS = 10
COVARIANCE_BETA = 0.6  # from one refresh to the next


class WhitenedAdam(AdamW):
    """`tf32` is for the two large matmuls. The covariance's root always needs all of fp32."""

    def __init__(
        self, head: Tensor, lr: float, betas: tuple[float, float], tf32: bool = False
    ) -> None:
        super().__init__([head], lr, betas, weight_decay=0.0)
        self.head, self.tf32, width = head, tf32, head.size(1)
        self.state[head] |= {
            "covariance": torch.zeros(width, width, device=head.device),
            "whitening": torch.zeros(width, width, device=head.device),
            "age": torch.zeros((), device="cpu"),  # where reading it waits for nothing
        }

    def count_step(self) -> bool:
        """Count a step that is about to be taken. Returns whether `renew` must come before it."""
        age = self.state[self.head]["age"]
        is_due = not age.tolist()
        age.add_(1).remainder_(REFRESH_STEPS)
        return is_due

    @torch.no_grad()
    def renew(self) -> None:
        assert self.head.grad is not None
        state, covariance = self.state[self.head], gram(with_cut(self.head.grad, cut_of(self.head)))
        state["covariance"].lerp_(covariance, 1 - COVARIANCE_BETA)
        state["whitening"].copy_(inverse_fourth_root(state["covariance"], DAMPING))

    @torch.no_grad()
    def step(self, lr_factor: Tensor | float) -> None:
        state = self.state[self.head]
        with tf32_matmuls(self.tf32):
            whitened = local(self.head.grad) @ state["whitening"]
            update = torch.zeros_like(whitened)
            self._move([update], [whitened], [state], lr_factor)
            local(self.head).addmm_(update, state["whitening"])
