"""Tuning on conversations: predict the assistant's tokens, in rows of several conversations.

Every assistant token counts equally. Logits are computed only for those tokens.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

from lmkiln.data.shards.batches import training_batches
from lmkiln.data.shards.packed import PackedRows, RowOrder
from lmkiln.data.shards.replay import ReplayOrder, replay_share
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.model.protocol import Model
from lmkiln.training.history import StartRow, best_step
from lmkiln.training.job import Job
from lmkiln.training.objectives.distillation import next_token_criterion
from lmkiln.training.step import Step, Trainer
from lmkiln.training.verdict import IMPROVED, MARGIN, FinishedRun


class ChatObjective:
    name, divergence_advice, can_extend = "chat", "Lower chat.lr.", False

    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self.shape, self.settings = job.shape(tokenizer), job.train
        self.criterion = next_token_criterion(job, tokenizer)
        context = job.model.context
        rows, self.held_out = (
            PackedRows(Path(x), context) for x in (job.train_shards, job.val_shards)
        )
        order = RowOrder(rows, job.train.batch_tokens // context, job.train.seed)
        self.order: RowOrder | ReplayOrder = order
        if job.post and replay_share(previous := Path(job.post.previous)):
            self.order = ReplayOrder(order, previous, packed=self.shape.traits.packs)
        self.val_tokens = len(self.held_out)

    def epochs(self, steps: int) -> dict[str, float]:
        return self.order.epochs(steps)

    def start(self, trainer: Trainer) -> None:
        """It needs nothing of the starting weights."""

    def batches(self, steps: range, trainer: Trainer) -> Iterator[Step]:
        batches = training_batches(self.order, steps, trainer.rows, trainer.rank.device)
        return (Step(*x, self.order.scored(step)) for step, x in zip(steps, batches, strict=True))

    def validate(self, trainer: Trainer, stride: int) -> float:
        return trainer.validate(self.held_out, stride)

    def before_training(self, validate_all: Callable[[], float]) -> StartRow:
        return {"loss_before": validate_all()}

    def scores(self, trainer: Trainer) -> dict[str, float]:
        return {}

    def results(self, run: FinishedRun, model: Model, folder: Path) -> dict[str, object]:
        epochs, before = self.epochs(len(run.log))[""], run.log[0]["loss_before"]
        said = {"verdict": _verdict(run, before, epochs), "epochs": round(epochs, 3)}
        return {"val_loss_before": before, **said}


def _verdict(run: FinishedRun, before: float, epochs: float) -> str:
    last, best = len(run.log), best_step(run.curve)
    if run.val_loss >= before:
        lr = max(row["lr"] for row in run.log)
        return f"no better than before tuning.{run.kept} Set chat.lr={lr / 3:.2g}."
    if run.curve[last] > run.curve[best] + MARGIN:
        shorter = epochs * max(1, best) / last
        return f"overfitted from step {best:,}.{run.kept} Set chat.epochs={shorter:.2g}."
    return f"{IMPROVED}: the loss on held-out replies fell from {before:.2f} to {run.val_loss:.2f}."
