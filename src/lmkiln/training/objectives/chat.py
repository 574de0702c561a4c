"""Tuning on conversations: predict the assistant's tokens, in rows of several conversations.

Every assistant token counts equally. Logits are computed only for those tokens.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from lmkiln.console import progress, say, warn
from lmkiln.data.chat.conversations import SPLITS, count_conversations, read_conversations
from lmkiln.data.shards.batches import Batch, training_batches
from lmkiln.data.shards.packed import PackedRows, Packing, RowOrder, write_rows
from lmkiln.data.tokenizer.template import ChatTemplate, Tokenized, with_chatml
from lmkiln.data.tokenizer.tokenizers import CHAT_TOKENS, Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.model.protocol import Criterion, Model, cross_entropy
from lmkiln.model.store import with_tokens
from lmkiln.training.history import StartRow, best_step
from lmkiln.training.job import ChatJob, Job
from lmkiln.training.step import Trainer
from lmkiln.training.verdict import IMPROVED, MARGIN, FinishedRun


class ChatObjective:
    name, divergence_advice, can_extend = "chat", "Lower chat.lr.", False

    def __init__(self, job: Job, chat: ChatJob, tokenizer: Tokenizer) -> None:
        self.shape, self.settings, self.counts = (
            chat.shape(job.shape(tokenizer)),
            job.train,
            chat.counts,
        )
        self.criterion: Criterion = cross_entropy
        context = job.model.context
        rows, self.held_out = (
            PackedRows(Path(x), context) for x in (job.train_shards, job.val_shards)
        )
        self.order = RowOrder(rows, job.train.batch_tokens // context, job.train.seed)
        self.val_tokens = len(self.held_out)

    def epochs(self, steps: int) -> dict[str, float]:
        return self.order.epochs(steps)

    def batches(
        self, steps: range, rows: range, device: torch.device
    ) -> Iterator[tuple[Batch, int]]:
        batches = training_batches(self.order, steps, rows, device)
        return zip(batches, map(self.order.scored, steps), strict=True)

    def validate(self, trainer: Trainer, stride: int) -> float:
        return trainer.validate(self.held_out, stride)

    def before_training(self, validate_all: Callable[[], float]) -> StartRow:
        return {"loss_before": validate_all()}

    def results(self, run: FinishedRun, model: Model, folder: Path) -> dict[str, object]:
        epochs, before = self.epochs(len(run.log))[""], run.log[0]["loss_before"]
        said = {"verdict": _verdict(run, before, epochs), "epochs": round(epochs, 3)}
        return {"val_loss_before": before, **self.counts, **said}


def _verdict(run: FinishedRun, before: float, epochs: float) -> str:
    last, best = len(run.log), best_step(run.curve)
    if run.val_loss >= before:
        lr = max(row["lr"] for row in run.log)
        return f"no better than before tuning.{run.kept} Set chat.lr={lr / 3:.2g}."
    if run.curve[last] > run.curve[best] + MARGIN:
        shorter = epochs * max(1, best) / last
        return f"overfitted from step {best:,}.{run.kept} Set chat.epochs={shorter:.2g}."
    return f"{IMPROVED}: the loss on held-out replies fell from {before:.2f} to {run.val_loss:.2f}."


def with_template(model: Model, tokenizer: Tokenizer) -> tuple[Model, Tokenizer]:
    """Give ChatML to a model that has no template, with rows for its tokens if it lacks them.

    Those tokens never occurred in training, so they start as copies of end-of-text.
    """
    if tokenizer.special.chat_template:
        return model, tokenizer
    tokenizer = with_chatml(tokenizer)
    new = [tokenizer.special_ids[name] for name in CHAT_TOKENS]
    return with_tokens(model, tokenizer.vocab_size, new, tokenizer.end_of_text), tokenizer


def pack_conversations(
    conversations: Path, model: Model, tokenizer: Tokenizer, out: Path
) -> dict[str, Packing]:
    """Write each split's rows to a folder of its name, and say what the context has cut."""
    template, context, result = ChatTemplate(tokenizer), model.shape.context, {}
    packed = model.shape.traits.takes_masks
    for split in SPLITS:
        tokenized = _tokenized(conversations, split, template)
        own = result[split] = write_rows(tokenized, out / split, context, packed=packed)
        if not own.rows:
            raise LmkilnError(
                f"No reply in the {own.conversations:,} {split} conversations starts within "
                f"model.context ({context:,} tokens). Raise model.context, or use shorter prompts."
            )
    total, cut, dropped = (
        sum(getattr(own, key) for own in result.values())
        for key in ("conversations", "cut", "dropped")
    )
    lost = f" {dropped:,} of them lost every reply, and are left out." * bool(dropped)
    (warn if cut else say)(
        f"{cut:,} of {total:,} conversations are cut at the context of {context:,} tokens.{lost}"
    )
    train = result["train"]
    say(
        f"{train.tokens:,} tokens fill {train.tokens / (train.rows * context):.0%} of "
        f"{train.rows:,} rows, and {train.scored:,} are the assistant's."
    )
    return result


def _tokenized(folder: Path, split: str, template: ChatTemplate) -> Iterator[Tokenized]:
    total = count_conversations(folder, split)
    with progress("tokenize conversations", total, show=total > 10_000) as report:
        for number, messages in enumerate(read_conversations(folder, split), start=1):
            try:
                yield template.tokenize(messages)
            except LmkilnError as error:
                start = messages[0]["content"][:60]
                where = f"{folder / split}.jsonl, line {number}, which begins {start!r}"
                raise LmkilnError(f"{where}: {error}") from None
            report(number)
