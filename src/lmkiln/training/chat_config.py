"""The `chat` section of params.yaml."""

import math
from typing import Annotated, Literal

from pydantic import Field

from lmkiln.config import Auto, Count, Positive, Seed
from lmkiln.data.chat.config import ConversationsConfig
from lmkiln.model.shape import Shape
from lmkiln.training.config import Keep, TrainConfig, TrainSettings

OWN_SHARE = 0.3  # of pretraining's automatic rate, for a model that was trained here
PUBLISHED_LR, ADAPTER_LR = 1e-4, 1e-3  # AdamW's peak rates for a published model, and for adapters
WANTED_STEPS, LARGEST_BATCH = 200, 2**16  # what an automatic batch aims for; tokens
VALIDATIONS, LEAST_INTERVAL = 20, 10


class ChatConfig(ConversationsConfig):
    epochs: Annotated[Positive, Field(le=10**4)] = 2.0
    batch_tokens: Auto | Annotated[Count, Field(le=2**30)] = "auto"
    optimizer: Auto | Literal["muon", "adamw"] = "auto"
    lr: Auto | Positive = "auto"
    lora_rank: Annotated[int, Field(ge=0)] = 0
    keep: Keep = "best"
    seed: Seed = 0

    def settings(self, shape: Shape, rows: int, *, published: bool) -> TrainSettings:
        """Return the trainer's settings, for conversations that fill that many rows."""
        sequences = self._sequences(rows, shape.context)
        steps, batch_tokens = math.ceil(self.epochs * rows / sequences), sequences * shape.context
        optimizer = self.optimizer
        if optimizer == "auto" or self.lora_rank:  # adapters always take AdamW
            optimizer = "adamw" if published or self.lora_rank else "muon"
        usual = TrainConfig(
            tokens=steps * batch_tokens,
            batch_tokens=batch_tokens,
            optimizer=optimizer,
            warmup=0.05,
            decay=0.95,
            weight_decay=0.0,
            max_epochs="none",
            val_every=max(LEAST_INTERVAL, steps // VALIDATIONS),
            keep=self.keep,
            seed=self.seed,
        ).resolved(shape)
        if (lr := self.lr) == "auto":
            lr = OWN_SHARE * usual.lr
            if self.lora_rank or (published and optimizer == "adamw"):
                lr = ADAPTER_LR if self.lora_rank else PUBLISHED_LR
        return usual.model_copy(update={"lr": lr, "adam_lr": usual.adam_lr * lr / usual.lr})

    def _sequences(self, rows: int, context: int) -> int:
        if self.batch_tokens != "auto":
            return self.batch_tokens // context
        fewest = max(2, min(8, 2048 // context))
        wanted = 2 ** math.floor(math.log2(self.epochs * rows / WANTED_STEPS))
        return int(max(fewest, min(wanted, LARGEST_BATCH // context)))
