"""How a run passes over its data, how often it validates, and what to warn of before it starts."""

import math
from collections.abc import Mapping
from pathlib import Path

from lmkiln.console import count
from lmkiln.data.mixture import naming_source
from lmkiln.data.shards.format import open_stream
from lmkiln.data.shards.order import DataOrder, MixtureOrder, Weights, sequences_drawn
from lmkiln.model.config import ModelConfig
from lmkiln.training.config import TrainSettings, epoch_tokens

SAFE_EPOCHS = 4  # up to here, repeated text is about as good as new text
DROPOUT_FACTOR = 4  # that many times more are safe with dropout
VALIDATIONS = 20  # in a run, unless train.val_every says otherwise
SHARE = 0.02  # of the run's arithmetic, that they may take
FORWARD_SHARE = 1 / 3  # of a training token's cost
LEAST_TOKENS = 2048  # in the subset, however short the run


def data_order(
    shards: Path, tokenizer_hash: str, settings: TrainSettings, context: int, mix: Weights
) -> MixtureOrder:
    """Return the order of the training data. A single source is a mixture of one, named ""."""
    orders = {}
    weights, sequences = mix or {"": (1.0, 1.0)}, settings.batch_tokens // context
    rules = (context, sequences, settings.seed, settings.shift_windows)
    for name in weights:
        with naming_source(name):
            stream = open_stream(shards / name, tokenizer_hash, scattered=True)
            earlier = None
            for run in settings.lineage:
                if run.data_tokens:
                    order = DataOrder(stream.head(run.data_tokens), *rules, earlier)
                    earlier = order, run.tokens // context
            orders[name] = DataOrder(stream, *rules, earlier)
    *earlier_decays, last = settings.decays
    return MixtureOrder(orders, weights, sequences, last.start, earlier_decays)


def source_draws(settings: TrainSettings, context: int, mix: Weights) -> dict[str, int]:
    """Return the tokens that a run takes from each source. A single source is named ""."""
    total, late = settings.steps, sum(map(len, settings.decays))
    size = settings.batch_tokens // context
    drawn = sequences_drawn(total * size, mix or {"": (1.0, 1.0)}, (total - late) * size)
    return {name: n * context for name, n in drawn.items()}


def source_epochs(
    settings: TrainSettings, lengths: Mapping[str, float], context: int, mix: Weights
) -> dict[str, float]:
    """Return the passes over each source, given its tokens."""
    drawn = source_draws(settings.fitted(lengths, context), context, mix)
    return {name: n / epoch_tokens({"": lengths[name]}, context) for name, n in drawn.items()}


def length_notes(
    settings: TrainSettings, lengths: Mapping[str, float], model: ModelConfig, mix: Weights
) -> list[str]:
    """Say if `max_epochs` shortens the run, and which text it is likely to memorise."""
    notes, epoch = [], epoch_tokens(lengths, model.context)
    unlimited = settings.model_copy(update={"max_epochs": "none"})
    asked, taken = (x.fitted(lengths, model.context).tokens for x in (unlimited, settings))
    if taken < asked:
        notes.append(
            f"train.max_epochs ({settings.max_epochs:g}) shortens the run and its schedule from "
            f"{count(asked)} tokens, which is {asked / epoch:.1f} epochs, to {count(taken)}."
        )
    safe = SAFE_EPOCHS * (DROPOUT_FACTOR if model.dropout else 1)
    for name, epochs in source_epochs(settings, lengths, model.context, mix).items():
        if round(epochs) > safe:
            remedy = f"Lower data.mix.{name}.weight." if name else f"Set train.max_epochs={safe}."
            notes.append(
                f"The run takes {epochs:.1f} epochs of {name or 'its data'}, and is likely to "
                f"memorise it. {remedy}"
            )
    return notes


def subset_stride(tokens: int, val_tokens: int) -> int:
    """Return n, such that a run of that many tokens validates on every nth window as it goes."""
    affordable = SHARE * tokens / FORWARD_SHARE / VALIDATIONS
    return max(1, min(math.ceil(val_tokens / affordable), val_tokens // LEAST_TOKENS))


def validation_interval(steps: int, batch_tokens: int, val_tokens: int) -> int:
    """Return the steps between validations, which never read more tokens than training does."""
    return math.ceil(max(steps / VALIDATIONS, val_tokens / batch_tokens))
