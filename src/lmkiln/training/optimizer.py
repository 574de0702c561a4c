"""Assign each weight to an optimizer, by its role."""

from collections import defaultdict

import torch
from torch import Tensor

from lmkiln.config import is_plugin
from lmkiln.distributed.dtensor import whole_shape
from lmkiln.distributed.mesh import Axis
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.graphs import Run, call
from lmkiln.model.build import Model
from lmkiln.optim.adamw import AdamW
from lmkiln.optim.muon import Muon
from lmkiln.optim.whitened import WhitenedAdam
from lmkiln.plugins.plugin import Plugin
from lmkiln.training.config import TrainSettings
from lmkiln.training.custom_optimizer import CustomOptimizer

TABLE_RATE = 2  # times adam_lr, beside Muon: for a whitened head, and for normalised embeddings


class Optimizer:
    """Matrices go to `train.optimizer` at `lr`; all else to AdamW at `adam_lr`.

    Beside Muon, a head's steps are whitened. Weight decay applies to matrices, and under AdamW
    alone to embeddings and heads too, as in GPT-2's recipe; never to scalars.

    `stage` is the ranks that have these layers, if not all do.
    """

    def __init__(
        self,
        model: Model,
        settings: TrainSettings,
        dtype: torch.dtype,
        rank: Rank,
        tf32: bool = False,
        stage: Axis | None = None,
    ) -> None:
        stage = stage or Axis(rank.index, rank.world_size)
        self.names: dict[Tensor, str] = {w: name for name, w in model.trained_weights().items()}
        self.lr, betas = settings.lr, (settings.beta1, settings.beta2)
        self.adamw: list[AdamW] = []
        with_muon, roles = settings.optimizer == "muon", model.roles()
        matrices: dict[Tensor, tuple[int, ...]] = {}  # Muon's, and the rows of their parts
        groups: dict[tuple[float, float], list[Tensor]] = defaultdict(list)  # by rate and decay
        for weight, name in self.names.items():
            role = roles[name]
            lr = settings.lr if role.kind == "matrix" else role.rate * settings.adam_lr
            if not with_muon:
                groups[lr, 0.0 if role.kind == "scalar" else settings.weight_decay].append(weight)
            elif role.kind == "matrix":
                matrices[weight] = role.parts or (whole_shape(weight)[0],)
            elif role.kind == "head":
                self.adamw.append(WhitenedAdam(weight, TABLE_RATE * lr, betas, tf32))
            else:
                groups[TABLE_RATE * lr if role.normalised else lr, 0.0].append(weight)
        self.adamw += [AdamW(weights, lr, betas, decay) for (lr, decay), weights in groups.items()]
        self.muon: Muon | None = None
        if matrices:
            self.muon = Muon(
                matrices,
                momentum=settings.momentum,
                weight_decay=settings.weight_decay,
                fused=matrices,
                # The iteration is stable in bf16, and overflows in fp16.
                dtype=torch.bfloat16 if dtype == torch.bfloat16 else torch.float32,
                rank=stage.index,
                world_size=stage.size,
                group=stage.group,
            )
        self._heads = [group for group in self.adamw if isinstance(group, WhitenedAdam)]
        self._lr_factor = torch.zeros((), device=rank.device)  # a graph would freeze a number

    def step(self, lr_factor: float, run: Run = call) -> None:
        if self.muon and self.muon.world_size > 1:  # the ranks gather its results
            run = call
        self._lr_factor.fill_(lr_factor)
        if sum(head.count_step() for head in self._heads):
            run(self._renew)
        run(self._move)

    def _renew(self) -> None:
        for head in self._heads:
            head.renew()

    def _move(self) -> None:
        for group in self.adamw:
            group.step(self._lr_factor)
        if self.muon:
            self.muon.step(self.lr * self._lr_factor)

    def state(self) -> dict[str, Tensor]:
        """Return the optimizer's tensors, each named after the weight that it belongs to."""
        groups = [("adamw", group.state) for group in self.adamw]
        groups += [("muon", self.muon.state)] if self.muon else []
        return {
            f"{optimizer}.{self.names[weight]}.{key}": tensor
            for optimizer, state in groups
            for weight, tensors in state.items()
            for key, tensor in tensors.items()
        }


def build_optimizer(
    model: Model,
    settings: TrainSettings,
    plugin: Plugin | None,
    dtype: torch.dtype,
    rank: Rank,
    tf32: bool = False,
    stage: Axis | None = None,
) -> Optimizer | CustomOptimizer:
    """Build the optimizer that the settings name. `plugin` is its code, if it is the user's."""
    if is_plugin(settings.optimizer):
        return CustomOptimizer(model, settings, plugin)
    return Optimizer(model, settings, dtype, rank, tf32, stage)
