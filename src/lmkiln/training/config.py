"""The `train` section of params.yaml, and the length and schedule of a run."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field

from lmkiln.config import (
    Auto,
    Config,
    Count,
    Fraction,
    NonNegative,
    Off,
    PluginName,
    Positive,
    Seed,
    Source,
    parse_count,
)
from lmkiln.data.config import REPLAY
from lmkiln.errors import LmkilnError
from lmkiln.model.architectures import architecture_of
from lmkiln.model.config import ModelConfig
from lmkiln.model.shape import Shape, round_up

Curve = Literal["linear", "cosine"]
Epochs = Off | Annotated[Positive, Field(le=10**6)]
LENGTH_KEYS = {"tokens", "epochs", "max_epochs"}
OptimizerName = Literal["muon", "adamw"]
SpikeRule = Literal["recheck", "skip", "ignore"]
Keep = Literal["best", "last"]
Beta = Annotated[float, Field(ge=0, lt=1)]
LARGE_BATCH = 2**16  # tokens a step. From here on, Muon runs take the GPT-2 speedrun's betas
# An extension warms up again over REWARM_SHARE of its steps. Its peak rate is the first run's times
# (1 - REWARM_DISCOUNT * the share of the tokens already trained): 0.55 for twice the tokens.
REWARM_SHARE, REWARM_DISCOUNT = 0.01, 0.9
# A sampled softmax costs the loss of about a tenth fewer tokens. From this share of a step's
# arithmetic in the head, the time that it saves is worth more.
SAMPLED_HEAD_SHARE = 0.2
LEAST_CANDIDATES = 2048
COPYING_TOKENS = 8_000_000  # the copy start gains 0.07 after 6M tokens, and loses 0.05 after 24M
SAMPLED_STEPS = 0.85  # the share of a run that samples. The rest has the whole softmax
TEACHER_WEIGHT = 0.5
Candidates = Auto | Off | Annotated[Count, Field(ge=2)]


def decay_start(steps: int, *, warmup: float, decay: float) -> int:
    """Return the first step of the decay, counted from 0."""
    return max(steps - round(decay * steps), round(warmup * steps))


def lr_factor(
    step: int, steps: int, *, warmup: float, decay: float, final: float, curve: Curve
) -> float:
    """Return the share of the peak rate at `step`, counted from 0.

    `warmup` and `decay` are shares of the run; a decay that would overlap the warm-up starts after
    it. The rate would reach `final` one step after the last, so no step is wasted at zero.
    """
    warmup_steps = round(warmup * steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    if step < (start := decay_start(steps, warmup=warmup, decay=decay)):
        return 1.0
    left = (steps - step) / (steps - start)
    if curve == "cosine":
        left = (1 - math.cos(math.pi * left)) / 2
    return final + (1 - final) * left


def mean_flops(shape: Shape, candidates: int | None, sampled: float = SAMPLED_STEPS) -> float:
    """Return a token's FLOPs, if that share of the steps has a softmax of so many candidates."""
    left_out = 1 - (candidates or shape.vocab_size) / shape.vocab_size
    return shape.flops_per_token - sampled * left_out * shape.head.flops


class EarlierRun(Config):
    """An item of `train.lineage`: a finished run, with the length that its own recipe gave."""

    tokens: Count
    epochs: Epochs = "none"
    max_epochs: Epochs = "none"
    optimizer_state: Literal["kept", "reset"] = "kept"  # by the run that extends it
    # If the run that extends it has more data: this run's data.tokens, and its shards' hash.
    data_tokens: Count | None = None
    shards: str | None = None


def epoch_tokens(lengths: Mapping[str, float], context: int) -> int:
    """Return the targets in one pass over sources of those lengths, but for any replayed text."""
    own = (length for name, length in lengths.items() if name != REPLAY)
    return sum(max(1, int(length - 1) // context) * context for length in own)


class TrainSettings(Config):
    """`TrainConfig` with every `auto` replaced by its value: what a recipe holds."""

    tokens: int
    batch_tokens: int
    optimizer: OptimizerName | PluginName
    lr: float
    adam_lr: float
    momentum: float
    beta1: float
    beta2: float
    weight_decay: float
    clip: float
    schedule: Curve
    warmup: float
    decay: float
    final_lr: float
    seed: int
    spikes: SpikeRule = "skip"
    epochs: Epochs = "none"
    max_epochs: Epochs = "none"
    shift_windows: bool = False
    val_every: Auto | int = "auto"
    keep: Keep = "last"
    patience: Off | int = "none"
    sampled_softmax: Candidates = "none"
    teacher: str = "none"
    teacher_weight: float = TEACHER_WEIGHT
    loss: str = "cross_entropy"
    lineage: list[EarlierRun] = []

    @property
    def steps(self) -> int:
        """The run's steps, with those of its lineage. Epochs count only once it is `fitted`."""
        return self.tokens // self.batch_tokens

    @property
    def segments(self) -> list[range]:
        """The steps of each run of the lineage, and then of this one. Each has its own schedule."""
        ends = [run.tokens // self.batch_tokens for run in self.lineage]
        return [range(*pair) for pair in pairwise([0, *ends, self.steps])]

    @property
    def decays(self) -> list[range]:
        """The steps of each segment's decay."""
        return [
            steps[decay_start(len(steps), warmup=self._warmup(steps), decay=self.decay) :]
            for steps in self.segments
        ]

    def lr_factor(self, step: int) -> float:
        steps = next(x for x in reversed(self.segments) if step >= x.start)
        peak = 1 - REWARM_DISCOUNT * steps.start / steps.stop
        return peak * lr_factor(
            step - steps.start,
            len(steps),
            warmup=self._warmup(steps),
            decay=self.decay,
            final=self.final_lr,
            curve=self.schedule,
        )

    def candidates(self, shape: Shape) -> int | None:
        """Return how many tokens a sampled softmax scores, or None if the run has none."""
        if self.sampled_softmax == "auto":
            is_large = shape.head.flops >= SAMPLED_HEAD_SHARE * shape.flops_per_token
            count = round_up(shape.vocab_size // 4, 64)
            is_worth_it = is_large and shape.traits.chunks_loss and count >= LEAST_CANDIDATES
            return count if is_worth_it else None
        if self.sampled_softmax == "none" or self.sampled_softmax >= shape.vocab_size:
            return None
        if not shape.traits.chunks_loss:
            raise LmkilnError(
                f"train.sampled_softmax needs the hooks hidden_states and head_weight, which "
                f"{shape.arch} lacks. Set it to auto."
            )
        return self.sampled_softmax

    def _warmup(self, segment: range) -> float:
        return REWARM_SHARE if segment.start else self.warmup

    def fitted(self, lengths: Mapping[str, float], context: int) -> Self:
        """Return it with every length in tokens, given the tokens of each source."""
        runs, batch = list[EarlierRun](), self.batch_tokens
        for run in reversed([*self.lineage, EarlierRun(**self.model_dump(include=LENGTH_KEYS))]):
            lengths = {"": run.data_tokens} if run.data_tokens else lengths
            epoch = epoch_tokens(lengths, context)
            wanted = run.tokens if run.epochs == "none" else run.epochs * epoch
            allowed = wanted if run.max_epochs == "none" else min(wanted, run.max_epochs * epoch)
            length = {
                "tokens": max(1, round(allowed) // batch) * batch,
                "epochs": "none",
                "max_epochs": "none",
            }
            runs.insert(0, run.model_copy(update=length))
        for before, after in pairwise(runs):
            if after.tokens <= before.tokens:
                raise LmkilnError(
                    f"train.lineage has a run of {before.tokens:,} tokens, and the next would end "
                    f"at {after.tokens:,}. Raise train.tokens or train.max_epochs, or start anew "
                    "with `lmkiln set train.lineage=[]`."
                )
        length = runs.pop().model_dump(include=LENGTH_KEYS)
        return self.model_copy(update=length | {"lineage": runs})

    def ancestor(self, index: int) -> Self:
        """Return the settings that a run of the lineage had."""
        length = self.lineage[index].model_dump(include=LENGTH_KEYS)
        return self.model_copy(update=length | {"lineage": self.lineage[:index]})


def _zero_or_count(value: object) -> int:
    return 0 if type(value) is int and not value else parse_count(value)


class TrainConfig(Config):
    tokens: Annotated[int, BeforeValidator(_zero_or_count)] = 640_000
    batch_tokens: Annotated[Count, Field(le=2**30)] = 2048
    optimizer: OptimizerName | PluginName = "muon"
    lr: Auto | Positive = "auto"
    adam_lr: Auto | Positive = "auto"
    momentum: Auto | Beta = "auto"
    beta1: Auto | Beta = "auto"
    beta2: Auto | Beta = "auto"
    weight_decay: Auto | NonNegative = "auto"
    clip: NonNegative = 1.0
    schedule: Curve = "linear"
    warmup: Auto | Fraction = "auto"
    decay: Fraction = 0.8
    final_lr: Fraction = 0.03
    seed: Seed = 0
    spikes: SpikeRule = "recheck"
    epochs: Epochs = "none"
    max_epochs: Epochs = 4.0
    shift_windows: bool = True
    val_every: Auto | Count = "auto"
    keep: Keep = "best"
    patience: Off | Count = "none"
    sampled_softmax: Candidates = "auto"
    teacher: Source = "none"
    teacher_weight: Fraction = TEACHER_WEIGHT
    loss: Literal["cross_entropy"] | PluginName = "cross_entropy"
    lineage: list[EarlierRun] = []

    @property
    def needs_all_logits(self) -> bool:
        return self.teacher != "none" or self.loss != "cross_entropy"

    def model_for(self, model: ModelConfig) -> ModelConfig:
        """Return the model as this run's recipe holds it. Only a short run starts copying."""
        first = self.lineage[0] if self.lineage else self
        if model.copy_start == "auto":
            is_short = first.epochs == "none" and first.tokens <= COPYING_TOKENS
            model = model.model_copy(update={"copy_start": is_short})
        return model.resolved()

    def resolved(self, model: ModelConfig | Shape) -> TrainSettings:
        """Replace each `auto` with its value. Adam's rates fall with width; Muon's need not."""
        first = self.lineage[0] if self.lineage else self  # an extension keeps its warm-up
        width, steps = model.width, max(1, first.tokens // self.batch_tokens)
        if self.optimizer == "muon":
            small = self.batch_tokens < LARGE_BATCH
            defaults = {
                "lr": 0.018,
                "adam_lr": _three_digits(0.006 * (128 / width) ** 0.5),
                "momentum": 0.9 if small else 0.95,
                "beta1": 0.7 if small else 0.8,
                "beta2": 0.99 if small else 0.95,
                "weight_decay": 0.01,
                "warmup": 0.0,
            }
        else:
            base = architecture_of(model.arch).adamw_lr  # at width 768, GPT-2 gets its 6e-4
            lr = _three_digits(base * (128 / width) ** 0.67) if self.lr == "auto" else self.lr
            defaults = {
                "lr": lr,
                "adam_lr": lr,
                "momentum": 0.0,
                "beta1": 0.9,
                "beta2": 0.95,
                "weight_decay": 0.1,
                "warmup": _three_digits(min(0.4, max(0.05, 100 / steps))),
            }
            if first.epochs != "none":  # its steps are not known yet
                defaults["warmup"] = 0.1
        if isinstance(model, ModelConfig) and model.init != "scratch":
            # Trained weights need smaller steps than new ones, and than new adapters.
            adam = 1e-3 if model.lora_rank else 1e-4
            if self.optimizer == "muon":
                if model.lora_rank and self.lr != "auto":  # adapters are all that is trained
                    adam = self.lr
                defaults |= {"lr": 0.002, "adam_lr": adam, "warmup": 0.1}
            else:
                lr = adam if self.lr == "auto" else self.lr
                defaults |= {"lr": lr, "adam_lr": lr, "warmup": 0.1}
        # Fine-tuning is too short to recover from sampling, and a run with patience may end early.
        is_new = isinstance(model, Shape) or model.init == "scratch"
        values = self.model_dump()
        may_sample = is_new and self.patience == "none" and not self.needs_all_logits
        if self.sampled_softmax == "auto" and not may_sample:
            values["sampled_softmax"] = "none"
        values |= {key: value for key, value in defaults.items() if values[key] == "auto"}
        if self.epochs != "none":  # so that the unused train.tokens is no part of the recipe
            values["tokens"] = self.batch_tokens
        return TrainSettings(**values)


def _three_digits(value: float) -> float:
    """Round to three digits, since the last bit of a power differs between maths libraries."""
    return float(f"{value:.3g}")
