"""The training loop, as every rank runs it."""

import math
import time
from pathlib import Path

from lmkiln.console import count, progress, say
from lmkiln.data.batches import training_batches
from lmkiln.data.order import DataOrder, share
from lmkiln.data.shards import open_stream
from lmkiln.data.tokenizer import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.hardware.ranks import Rank
from lmkiln.model.transformer import Transformer
from lmkiln.training.job import Job
from lmkiln.training.results import LogRow, write_results
from lmkiln.training.step import Trainer


def train(job: Job, rank: Rank) -> None:
    settings, context = job.train, job.model.context
    tokenizer = Tokenizer.load(Path(job.tokenizer))
    stream = open_stream(Path(job.train_shards), tokenizer.hash)
    val_stream = open_stream(Path(job.val_shards), tokenizer.hash)
    order = DataOrder(stream, context, settings.batch_tokens // context, settings.seed)
    model = Transformer(job.model.shape(tokenizer.vocab_size))
    model.initialise(settings.seed)
    trainer = Trainer(model, settings, job.plan, rank)
    if rank.leads:
        epochs = settings.steps * order.sequences / order.windows
        say(
            f"Training {count(model.shape.parameters)} parameters for {settings.steps:,} steps "
            f"({epochs:.2f} epochs) on {job.plan}."
        )

    steps = range(settings.steps)
    rows = share(order.sequences, rank.index, rank.world_size)
    batches = training_batches(order, steps, rows, rank.device)
    validate_every = validation_interval(settings.steps, settings.batch_tokens, len(val_stream))
    log: list[LogRow] = []
    with progress("train", settings.steps, show=rank.leads) as report:
        for step in steps:
            started, lr_factor = time.perf_counter(), settings.lr_factor(step)
            loss, norm = trainer.backward(*next(batches))
            if not math.isfinite(loss + norm):
                raise LmkilnError(f"The loss is not finite at step {step + 1}. Lower train.lr.")
            trainer.update(norm, lr_factor)
            speed = settings.batch_tokens / (time.perf_counter() - started)

            row = LogRow(
                step=step + 1,
                loss=loss,
                lr=settings.lr * lr_factor,
                grad_norm=norm,
                tokens_per_second=round(speed, 1),
            )
            if (step + 1) % validate_every == 0 or step + 1 == settings.steps:
                row["val_loss"] = trainer.validate(val_stream)
            log.append(row)
            report(step + 1, f"loss {loss:.3f}  {speed:,.0f} tokens/s")
    if rank.leads:
        write_results(job, trainer, tokenizer, log)


def validation_interval(steps: int, batch_tokens: int, val_tokens: int) -> int:
    """Steps between validations: at most 20 in a run, costing at most 2% of it."""
    forward_share = 1 / 3  # of a training token's cost
    return math.ceil(max(steps / 20, val_tokens * forward_share / 0.02 / batch_tokens))
