"""The `chat`, `dpo` and `grpo` sections of params.yaml, and the trainer's settings for each."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from lmkiln.config import Auto, Count, Fraction, PluginName, Positive, Seed, Source
from lmkiln.data.config import ConversationsConfig, PreferencesConfig, PromptsConfig
from lmkiln.model.shape import Shape, round_up
from lmkiln.training.config import TEACHER_WEIGHT, Keep, TrainConfig, TrainSettings

OWN_SHARE = 0.3  # of pretraining's automatic rate, for a model that was trained here
PUBLISHED_LR, ADAPTER_LR = 1e-4, 1e-3  # AdamW's peak rates for a published model, and for adapters
WANTED_STEPS, LARGEST_BATCH = 200, 2**16  # what an automatic batch aims for; tokens
FEWEST_PAIRS, MOST_PAIRS = 8, 64
VALIDATIONS, LEAST_INTERVAL = 20, 10
Epochs = Annotated[Positive, Field(le=10**4)]
Rank = Annotated[int, Field(ge=0)]


class ChatConfig(ConversationsConfig):
    epochs: Epochs = 2.0
    batch_tokens: Auto | Annotated[Count, Field(le=2**30)] = "auto"
    optimizer: Auto | Literal["muon", "adamw"] = "auto"
    lr: Auto | Positive = "auto"
    lora_rank: Rank = 0
    keep: Keep = "best"
    seed: Seed = 0
    teacher: Source = "none"
    teacher_weight: Fraction = TEACHER_WEIGHT

    def settings(self, shape: Shape, rows: int, *, published: bool) -> TrainSettings:
        """Return the trainer's settings, for conversations that fill that many rows."""
        sequences = self._sequences(rows, shape.context)
        steps, optimizer = math.ceil(self.epochs * rows / sequences), self.optimizer
        if optimizer == "auto" or self.lora_rank:  # adapters always take AdamW
            optimizer = "adamw" if published or self.lora_rank else "muon"
        own = self.model_dump(include={"keep", "seed", "teacher", "teacher_weight"})
        usual = _usual(shape, steps, sequences * shape.context, optimizer=optimizer, **own)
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


class DpoConfig(PreferencesConfig):
    beta: Positive = 0.1
    epochs: Epochs = 1.0
    pairs: Auto | Annotated[Count, Field(le=2**16)] = "auto"
    lr: Auto | Positive = "auto"
    lora_rank: Rank = 0
    keep: Keep = "best"
    seed: Seed = 0

    def pairs_in_step(self, count: int) -> int:
        wanted = 2 ** math.floor(math.log2(self.epochs * count / WANTED_STEPS))
        automatic = int(min(count, max(FEWEST_PAIRS, min(wanted, MOST_PAIRS))))
        return automatic if self.pairs == "auto" else self.pairs

    def settings(self, shape: Shape, count: int, tokens: int) -> TrainSettings:
        """Return the trainer's settings, for `count` pairs that have that many tokens in all."""
        pairs = self.pairs_in_step(count)
        steps = math.ceil(self.epochs * count / pairs)
        return _on_records(self, shape, steps, pairs * tokens // count, power=1.0)


class GrpoConfig(PromptsConfig):
    reward: Literal["exact"] | PluginName = "exact"
    group: Annotated[int, Field(ge=2, le=1024)] = 8
    prompts: Annotated[Count, Field(le=2**16)] = 8
    steps: Count = 100
    max_tokens: Count = 256
    lr: Auto | Positive = "auto"
    lora_rank: Rank = 0
    keep: Keep = "best"
    seed: Seed = 0

    def settings(self, shape: Shape, count: int, tokens: int) -> TrainSettings:
        """Return the trainer's settings, for `count` prompts that have that many tokens in all."""
        length = min(shape.context, tokens // count + self.max_tokens // 2)
        return _on_records(self, shape, self.steps, self.prompts * self.group * length, power=1.25)


def _usual(shape: Shape, steps: int, batch_tokens: int, **keys: Any) -> TrainSettings:
    return TrainConfig(
        tokens=steps * batch_tokens,
        batch_tokens=batch_tokens,
        warmup=0.05,
        decay=0.95,
        weight_decay=0.0,
        max_epochs="none",
        val_every=max(LEAST_INTERVAL, steps // VALIDATIONS),
        sampled_softmax="none",
        **keys,
    ).resolved(shape)


def _on_records(
    config: DpoConfig | GrpoConfig, shape: Shape, steps: int, tokens: int, power: float
) -> TrainSettings:
    """A step's `tokens` are only typical.

    The automatic rate is the usual 1e-6 at a 7B's width, and falls with that power of the width.
    """
    lr = float(f"{1e-6 * (4096 / shape.width) ** power * (10 if config.lora_rank else 1):.2g}")
    return _usual(
        shape,
        steps,
        round_up(max(1, tokens), shape.rows_together * shape.context),
        optimizer="adamw",
        lr=lr if config.lr == "auto" else config.lr,
        spikes="ignore",  # these losses leap from batch to batch
        keep=config.keep,
        seed=config.seed,
    )


PostConfig = ChatConfig | DpoConfig | GrpoConfig
