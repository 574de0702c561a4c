"""Which optimizer takes which of the transformer's weights."""

import torch
from torch import Tensor

from lmkiln.hardware.ranks import Rank
from lmkiln.model.transformer import Transformer
from lmkiln.optim.muon import Muon
from lmkiln.training.config import TrainSettings


class Optimizer:
    """The blocks' matrices go to `train.optimizer` at `lr`; all else to AdamW at `adam_lr`.

    Weight decay applies to the blocks' matrices, and under AdamW alone to the tables too, as in
    GPT-2's recipe. It never applies to norms and biases.
    """

    def __init__(
        self, model: Transformer, settings: TrainSettings, dtype: torch.dtype, rank: Rank
    ) -> None:
        matrices = [weight for weight in model.blocks.parameters() if weight.ndim == 2]
        tables = list(model.parameters(recurse=False))
        vectors = [weight for weight in model.parameters() if weight.ndim == 1]
        self.lr, decay = settings.lr, settings.weight_decay
        self.muon: Muon | None = None
        if settings.optimizer == "muon":
            self.muon = Muon(
                matrices,
                momentum=settings.momentum,
                weight_decay=decay,
                # The iteration is stable in bf16, and overflows in fp16.
                dtype=torch.bfloat16 if dtype == torch.bfloat16 else torch.float32,
                rank=rank.index,
                world_size=rank.world_size,
            )
            groups = [(tables + vectors, settings.adam_lr, 0.0)]
        else:
            groups = [
                (matrices, settings.lr, decay),
                (tables, settings.adam_lr, decay),
                (vectors, settings.adam_lr, 0.0),
            ]
        self.adamw = torch.optim.AdamW(
            [{"params": w, "peak_lr": lr, "weight_decay": d} for w, lr, d in groups if w],
            betas=(settings.beta1, settings.beta2),
            fused=True,
        )

    def step(self, lr_factor: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        self.adamw.step()
        if self.muon:
            self.muon.step(self.lr * lr_factor)

    def tensors(self) -> list[Tensor]:
        moments = [tensor for state in self.adamw.state.values() for tensor in state.values()]
        return moments + (self.muon.velocities if self.muon else [])
