"""Which optimizer takes which of the transformer's weights."""

from collections import defaultdict

import torch
from torch import Tensor

from lmkiln.hardware.ranks import Rank
from lmkiln.model.transformer import Transformer
from lmkiln.optim.adamw import AdamW
from lmkiln.optim.muon import Muon
from lmkiln.training.config import TrainSettings

MIX_RATE = 5  # times adam_lr, for the few scalars that weigh skips and value embeddings


def _kind(name: str, weight: Tensor) -> str:
    """Adapters count as tables: they are too thin for Muon."""
    if weight.ndim == 1:
        return "mix" if name.endswith("_mix") else "vector"
    return "matrix" if name.endswith(".weight") else "table"


class Optimizer:
    """The blocks' matrices go to `train.optimizer` at `lr`; all else to AdamW at `adam_lr`.

    Weight decay applies to the blocks' matrices, and under AdamW alone to the tables too, as in
    GPT-2's recipe. It never applies to norms and biases.
    """

    def __init__(
        self, model: Transformer, settings: TrainSettings, dtype: torch.dtype, rank: Rank
    ) -> None:
        kinds: dict[str, list[Tensor]] = defaultdict(list)
        for name, trained in model.trained_weights().items():
            kinds[_kind(name, trained)].append(trained)
        matrices, tables, vectors = kinds["matrix"], kinds["table"], kinds["vector"]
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
        groups.append((kinds["mix"], MIX_RATE * settings.adam_lr, 0.0))
        betas = (settings.beta1, settings.beta2)
        self.adamw = [AdamW(weights, lr, betas, d) for weights, lr, d in groups if weights]
        self.names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}

    def step(self, lr_factor: float) -> None:
        for group in self.adamw:
            group.step(lr_factor)
        if self.muon:
            self.muon.step(self.lr * lr_factor)

    def state(self) -> dict[str, Tensor]:
        """Every tensor that it keeps, named after the weight that it belongs to."""
        velocities = self.muon.velocities if self.muon else {}
        state = {f"muon.{self.names[weight]}": tensor for weight, tensor in velocities.items()}
        for weight, moments in (item for group in self.adamw for item in group.state.items()):
            state |= {f"adamw.{self.names[weight]}.{key}": t for key, t in moments.items()}
        return state
