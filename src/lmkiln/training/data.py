"""A job's data: the order that it is trained in, and the streams that it is validated on."""

from collections.abc import Sequence
from pathlib import Path

from lmkiln.data.parts import naming_source
from lmkiln.data.shards.format import (
    TokenStream,
    open_stream,
    open_streams,
    stored_lengths,
    validated_on,
)
from lmkiln.data.shards.mixture import MixtureOrder
from lmkiln.data.shards.order import DataOrder
from lmkiln.data.shards.packed import PackedRows, RowOrder
from lmkiln.errors import LmkilnError
from lmkiln.training.config import TrainSettings
from lmkiln.training.job import Job


def fitted_settings(job: Job) -> TrainSettings:
    """Return the job's settings with the length that its data gives it."""
    if job.chat:
        return job.train
    return job.train.fitted(stored_lengths(Path(job.train_shards)).values(), job.model.context)


def data_order(job: Job, settings: TrainSettings, tokenizer_hash: str) -> MixtureOrder:
    """Return the order of the training data. A single source is a mixture of one, named ""."""
    context, orders = job.model.context, {}
    weights, sequences = job.mix or {"": (1.0, 1.0)}, settings.batch_tokens // context
    rules = (context, sequences, settings.seed, settings.shift_windows)
    for name in weights:
        with naming_source(name):
            stream = open_stream(Path(job.train_shards, name), tokenizer_hash, scattered=True)
            earlier = None
            for run in settings.lineage:
                if run.data_tokens:
                    order = DataOrder(stream.head(run.data_tokens), *rules, earlier)
                    earlier = order, run.tokens // context
            orders[name] = DataOrder(stream, *rules, earlier)
    return MixtureOrder(orders, weights, sequences, settings.decay_step, settings.decays[:-1])


def order_and_held_out(
    job: Job, settings: TrainSettings, tokenizer_hash: str
) -> tuple[MixtureOrder | RowOrder, Sequence[TokenStream | PackedRows]]:
    """Return what the loop trains and validates on: text, or the rows of conversations."""
    if not job.chat:
        return data_order(job, settings, tokenizer_hash), validation_streams(job, tokenizer_hash)
    context = job.model.context
    train, val = (PackedRows(Path(x), context) for x in (job.train_shards, job.val_shards))
    return RowOrder(train, settings.batch_tokens // context, settings.seed), [val]


def validation_streams(job: Job, tokenizer_hash: str) -> list[TokenStream]:
    streams = open_streams(Path(job.val_shards), tokenizer_hash)
    if min(map(len, streams.values())) < 2:
        raise LmkilnError(
            "There is nothing to validate on. Raise data.val_tokens, or lengthen data.val_source."
        )
    return [streams[name] for name in validated_on(streams)]
