"""Pretraining: predict every next token of a mixture of texts."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lmkiln.data.shards.batches import count_targets, training_batches
from lmkiln.data.shards.format import TokenStream, open_streams, validated_on
from lmkiln.data.shards.prompts import write_prompts
from lmkiln.data.shards.replay import keep_replay
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.model.protocol import Model
from lmkiln.training.config import TrainConfig, epoch_tokens
from lmkiln.training.epochs import data_order
from lmkiln.training.history import Spike, StartRow, worst_spikes
from lmkiln.training.job import Job, fitted_settings
from lmkiln.training.objectives.distillation import next_token_criterion
from lmkiln.training.step import Step, Trainer
from lmkiln.training.verdict import FinishedRun, Outcome, verdict

SAMPLE_PIECES, PIECE_TOKENS = 256, 2**14  # of a stream, for counting its tokens
QUOTED_TOKENS = 40  # of a spike


class TextObjective:
    name, can_extend = "train", True
    divergence_advice = "Lower train.lr and train.adam_lr, or raise train.warmup."

    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self.job, self.tokenizer = job, tokenizer
        self.shape, self.settings = job.shape(tokenizer), fitted_settings(job)
        self.criterion = next_token_criterion(job, tokenizer)
        shards, context = Path(job.train_shards), job.model.context
        self.order = data_order(shards, tokenizer.hash, self.settings, context, job.mix)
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
        keep_replay(Path(job.train_shards), job.mix, tokenizer, folder)
        train = open_streams(Path(job.train_shards), tokenizer.hash)
        surprises = _surprises(train.values(), tokenizer.vocab_size)
        for row in run.log:  # an earlier run's, if this one extends it
            row.pop("spike", None)
        for row, _ in worst_spikes(run.log):
            row["spike"] = self._spike(row["step"], surprises)
        epoch = epoch_tokens({name: len(x) for name, x in train.items()}, job.model.context)
        limit, one_more = job.train.max_epochs, settings.tokens + settings.batch_tokens
        usual = TrainConfig(batch_tokens=settings.batch_tokens, optimizer=settings.optimizer)
        weights, roles = model.trained_weights(), model.roles()
        matrices = (x.detach() for n, x in weights.items() if roles[n].kind in ("matrix", "head"))
        wanted = sum(_counts(stream, tokenizer.vocab_size) for stream in self.held_out)
        outcome = Outcome(
            **vars(run),
            unigram_loss=float(np.average(surprises, weights=wanted)),
            weight_size=max((float(x.square().mean().sqrt()) for x in matrices), default=0),
            settings=settings,
            usual=usual.resolved(job.model),
            epoch=epoch,
            max_epochs=limit if limit != "none" and one_more > limit * epoch else None,
        )
        epochs = len(run.log) * settings.batch_tokens / epoch
        return {"verdict": verdict(outcome), "epochs": round(epochs, 3)}

    def _spike(self, step: int, surprises: NDArray[np.float64]) -> Spike:
        """Quote the step's sequence with the rarest tokens, which is the likeliest cause."""
        sources = [name for name, numbers in self.order.numbers(step - 1).items() for _ in numbers]
        batch = self.order.read(step - 1, range(len(sources)))
        row = int(surprises[batch].mean(1).argmax())
        text = self.tokenizer.decode(batch[row, 1 : 1 + QUOTED_TOKENS].tolist())
        return Spike(sequence=row + 1, source=sources[row], text=text)


def _surprises(train: Iterable[TokenStream], vocab_size: int) -> NDArray[np.float64]:
    """Return each token's loss, for a model that knows only how frequent each is."""
    seen = 1 + np.sum([_counts(stream, vocab_size) for stream in train], axis=0)
    return np.asarray(-np.log(seen / seen.sum()))


def _counts(stream: TokenStream, vocab_size: int) -> NDArray[np.int64]:
    starts = range(0, len(stream), max(PIECE_TOKENS, len(stream) // SAMPLE_PIECES))
    sample = np.concatenate([stream.read(start, PIECE_TOKENS) for start in starts])
    return np.bincount(sample, minlength=vocab_size)
