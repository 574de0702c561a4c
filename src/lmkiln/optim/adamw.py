"""PyTorch's fused AdamW, and its whitened form for the output head."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from lmkiln.distributed.tensors import gradient_of, gram, local, zeros_like
from lmkiln.kernels.matmuls import tf32_matmuls
from lmkiln.optim.roots import inverse_fourth_root

DAMPING = 0.03
REFRESH_STEPS = 10
COVARIANCE_BETA = 0.6  # from one refresh to the next


class AdamW:
    """Calls torch's function, and not its class.

    The class makes the moments at the first step, too late for a checkpoint to be loaded into them.
    It also imports the compiler, which costs every process seconds.
    """

    def __init__(
        self, weights: Sequence[Tensor], lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        self.lr, self.betas, self.weight_decay = lr, betas, weight_decay
        self.state = {
            weight: {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": zeros_like(weight),
                "exp_avg_sq": zeros_like(weight),
            }
            for weight in weights
        }

    @torch.no_grad()
    def step(self, lr_factor: Tensor | float) -> None:
        weights = [weight for weight in self.state if weight.grad is not None]
        grads = [local(weight.grad) for weight in weights]
        self._move([*map(local, weights)], grads, [self.state[x] for x in weights], lr_factor)

    def _move(
        self,
        weights: list[Tensor],
        grads: list[Tensor],
        states: list[dict[str, Tensor]],
        lr_factor: Tensor | float,
    ) -> None:
        adamw(
            weights,
            grads,
            [local(state["exp_avg"]) for state in states],
            [local(state["exp_avg_sq"]) for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=self.lr * lr_factor,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )


class WhitenedAdam(AdamW):
    """Adam for the output head, in a basis where its inputs are less correlated.

    Hidden states share a few strong directions, which Adam's scale for each entry cannot see: a
    step along them moves every logit, and so limits the rate in all the others. With C the
    covariance of the gradient's columns, both the gradient and Adam's step are multiplied by C **
    -1/4.

    `tf32` is for the two large matmuls. The covariance's root always needs all of fp32.
    """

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
        state, covariance = self.state[self.head], gram(gradient_of(self.head))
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
