"""Pretraining: predict every next token of a mixture of texts."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lmkiln.data.mixture import naming_source
from lmkiln.data.shards.batches import count_targets, training_batches
from lmkiln.data.shards.format import TokenStream, open_stream, open_streams, validated_on
from lmkiln.data.shards.order import DataOrder, MixtureOrder
from lmkiln.data.shards.prompts import write_prompts
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.model.protocol import Model
from lmkiln.training.config import TrainConfig, TrainSettings, epoch_tokens
from lmkiln.training.history import StartRow
from lmkiln.training.job import Job, fitted_settings
from lmkiln.training.objectives.distillation import next_token_criterion
from lmkiln.training.step import Step, Trainer
from lmkiln.training.verdict import FinishedRun, Outcome, verdict

SAMPLE_PIECES, PIECE_TOKENS = 256, 2**14  # of a stream, for counting its tokens


class TextObjective:
    name, can_extend = "train", True
    divergence_advice = "Lower train.lr and train.adam_lr, or raise train.warmup."

    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self.job, self.tokenizer = job, tokenizer
        self.shape, self.settings = job.shape(tokenizer), fitted_settings(job)
        self.criterion = next_token_criterion(job, tokenizer)
        self.order = _data_order(job, self.settings, tokenizer.hash)
        streams = open_streams(Path(job.val_shards), tokenizer.hash)
        if min(map(len, streams.values())) < 2:
            raise LmkilnError(
                "There is nothing to validate on. Raise data.val_tokens, or lengthen "
                "data.val_source."
            )
        self.held_out = [streams[name] for name in validated_on(streams)]
        self.val_tokens = sum(map(len, self.held_out))

    def epochs(self, steps: int) -> dict[str, float]:
        return self.order.epochs(steps)

    def start(self, trainer: Trainer) -> None:
        """It needs nothing of the starting weights."""

    def batches(self, steps: range, trainer: Trainer) -> Iterator[Step]:
        for batch in training_batches(self.order, steps, trainer.rows, trainer.rank.device):
            yield Step(*batch, self.settings.batch_tokens)

    def validate(self, trainer: Trainer, stride: int) -> float:
        counts = [count_targets(stream, self.shape.context, stride) for stream in self.held_out]
        return statistics.fmean([trainer.validate(x, stride) for x in self.held_out], counts)

    def before_training(self, validate_all: Callable[[], float]) -> StartRow:
        return {}

    def scores(self, trainer: Trainer) -> dict[str, float]:
        return {}

    def results(self, run: FinishedRun, model: Model, folder: Path) -> dict[str, object]:
        job, settings, tokenizer = self.job, self.settings, self.tokenizer
        write_prompts(self.held_out, tokenizer, folder)
        train = list(open_streams(Path(job.train_shards), tokenizer.hash).values())
        epoch = epoch_tokens(map(len, train), job.model.context)
        limit, one_more = job.train.max_epochs, settings.tokens + settings.batch_tokens
        usual = TrainConfig(batch_tokens=settings.batch_tokens, optimizer=settings.optimizer)
        weights, roles = model.trained_weights(), model.roles()
        matrices = (x.detach() for n, x in weights.items() if roles[n].kind in ("matrix", "head"))
        outcome = Outcome(
            **vars(run),
            unigram_loss=_unigram_loss(train, self.held_out, tokenizer.vocab_size),
            weight_size=max((float(x.square().mean().sqrt()) for x in matrices), default=0),
            settings=settings,
            usual=usual.resolved(job.model),
            epoch=epoch,
            max_epochs=limit if limit != "none" and one_more > limit * epoch else None,
        )
        epochs = len(run.log) * settings.batch_tokens / epoch
        return {"verdict": verdict(outcome), "epochs": round(epochs, 3)}


def _data_order(job: Job, settings: TrainSettings, tokenizer_hash: str) -> MixtureOrder:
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
    *earlier_decays, last = settings.decays
    return MixtureOrder(orders, weights, sequences, last.start, earlier_decays)


def _unigram_loss(
    train: Sequence[TokenStream], val: Sequence[TokenStream], vocab_size: int
) -> float:
    """Return the validation loss of a model that knows only how frequent each token is."""
    seen, wanted = (sum(_counts(x, vocab_size) for x in streams) for streams in (train, val))
    probabilities = (seen + 1) / np.sum(seen + 1)
    return float(-np.average(np.log(probabilities), weights=wanted))


def _counts(stream: TokenStream, vocab_size: int) -> NDArray[np.int64]:
    starts = range(0, len(stream), max(PIECE_TOKENS, len(stream) // SAMPLE_PIECES))
    sample = np.concatenate([stream.read(start, PIECE_TOKENS) for start in starts])
    return np.bincount(sample, minlength=vocab_size)
