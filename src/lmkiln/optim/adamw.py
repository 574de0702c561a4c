"""PyTorch's fused AdamW, through its function.

Its class makes the moments at the first step, too late for a checkpoint to be loaded into them, and
imports the compiler, which costs every process seconds.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from lmkiln.distributed.dtensor import local, zeros_like


class AdamW:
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
