"""Next-token losses other than the plain one: a teacher's distribution, and a loss of the user's.

With a teacher's weight w, a token's loss is (1 - w) times the usual one, plus w times the
cross-entropy against the teacher's distribution (Geoffrey Hinton and others, 2015, at a temperature
of 1). Only the teacher's hidden states are kept. Its logits are made beside each chunk of the
student's. Validation always takes the plain cross-entropy, so that runs compare.
"""

import inspect
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.data.tokenizer.tokenizers import Tokenizer, load_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.model.protocol import Criterion, Execution, Model, cross_entropy
from lmkiln.model.scorer import Pass, TokenLoss
from lmkiln.model.shape import read_shape
from lmkiln.model.store import frozen_model
from lmkiln.model.transformer import Transformer
from lmkiln.plugins.plugin import Plugin
from lmkiln.training.job import Job

USUAL: TokenLoss = partial(F.cross_entropy, reduction="none")


def next_token_criterion(job: Job, tokenizer: Tokenizer) -> Criterion:
    usual = own_loss(plugin) if (plugin := job.plugins.get(job.train.loss)) else USUAL
    if job.teacher:
        return Distillation(Path(job.teacher), job.train.teacher_weight, tokenizer, usual)
    if plugin:
        return lambda model, passed, execution: model.scorer(execution).summed(passed, usual)
    return cross_entropy


class Distillation:
    """A `Criterion`. The teacher is loaded at the first call, so only ranks with a head hold it."""

    def __init__(self, folder: Path, weight: float, tokenizer: Tokenizer, usual: TokenLoss) -> None:
        self.folder, self.weight, self.usual = folder, weight, usual
        self.vocab_size = tokenizer.vocab_size
        self.teacher: Model | None = None

    def __call__(self, model: Model, passed: Pass, execution: Execution) -> Tensor:
        inputs, dtype = passed.inputs, execution.dtype
        if (teacher := self.teacher) is None:
            teacher = frozen_model(self.folder, dtype, inputs.device, packed=model.shape.packed)
            if isinstance(teacher, Transformer):
                teacher.lengthen(model.shape.context)
        with torch.no_grad():
            hidden, self.teacher = teacher(inputs, Execution(dtype)), teacher

        def token_loss(logits: Tensor, targets: Tensor, hidden: Tensor) -> Tensor:
            wanted = teacher.logits(hidden)[:, : self.vocab_size].softmax(1)
            log_probs = logits.log_softmax(1)
            soft = -torch.linalg.vecdot(wanted, log_probs[:, : self.vocab_size])
            if self.usual is USUAL:
                return F.nll_loss(log_probs, targets, reduction="none").lerp(soft, self.weight)
            return self.usual(logits, targets).lerp(soft, self.weight)

        return model.scorer(execution).summed(passed, token_loss, hidden)


def require_teachable(key: str, folder: Path, tokenizer: Tokenizer, context: int) -> None:
    """Refuse a teacher to which some id of the student's means something else."""
    theirs = load_tokenizer(folder)
    if theirs.hash != tokenizer.hash:
        ours, known = _vocabulary(tokenizer), _vocabulary(theirs)
        if wrong := [n for n, token in enumerate(ours) if known[n : n + 1] != [token]]:
            raise LmkilnError(
                f"{key} has another tokenizer: it differs in {len(wrong):,} of the student's "
                f"{len(ours):,} tokens, the first {ours[wrong[0]].decode(errors='replace')!r}. Set "
                "tokenizer.source to the teacher's, or choose a teacher of the student's family."
            )
    if (longest := read_shape(folder).full_context(theirs.special.max_length)) < context:
        raise LmkilnError(f"{key} has a context of {longest:,}. Set model.context to at most that.")


def _vocabulary(tokenizer: Tokenizer) -> list[bytes]:
    special = {n: name.encode() for name, n in tokenizer.special_ids.items()}
    return [special.get(n) or tokenizer.token_bytes(n) for n in range(tokenizer.vocab_size)]


def own_loss(plugin: Plugin) -> TokenLoss:
    """Load the user's `NAME(logits, targets)`, whose result is checked at each call."""
    loss = plugin.load()
    if "config" in (parameters := inspect.signature(loss).parameters):
        loss = partial(loss, config=plugin.config({}))
    if len(parameters.keys() - {"config"}) < 2:
        raise LmkilnError(f"train.loss is {plugin.entry}, which should take logits and targets.")

    def checked(logits: Tensor, targets: Tensor) -> Tensor:
        losses: Tensor = loss(logits, targets)
        if (
            getattr(losses, "shape", None) != targets.shape
            or losses.requires_grad != logits.requires_grad
        ):
            raise LmkilnError(
                f"{plugin.entry} should return one loss for each token, with a gradient, as "
                'F.cross_entropy(logits, targets, reduction="none") does. lmkiln takes the mean.'
            )
        return losses.float()

    return checked


def try_loss(plugin: Plugin, vocab_size: int) -> None:
    own_loss(plugin)(torch.zeros(2, vocab_size, requires_grad=True), torch.arange(2))
