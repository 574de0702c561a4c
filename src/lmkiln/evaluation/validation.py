"""The evaluate stage: loss and bits per byte on the validation text, and the tasks' scores."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from lmkiln.console import detail
from lmkiln.data.config import OWN_VALIDATION
from lmkiln.data.shards.batches import Batch, count_windows, validation_batches
from lmkiln.data.shards.format import TokenStream, open_streams, validated_on
from lmkiln.data.shards.order import share
from lmkiln.data.task_items import Task
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.evaluation.config import HEADLINES, HELD_OUT, HELD_OUT_METRICS
from lmkiln.evaluation.scoring import Score, Scores, score_parts
from lmkiln.evaluation.tasks import Metrics, all_metrics, show_scores, task_requests
from lmkiln.files import read_versioned, write_versioned
from lmkiln.hardware.plan import Plan
from lmkiln.kernels.loss import IGNORE
from lmkiln.model.protocol import PLAIN, Execution, Model, token_losses
from lmkiln.model.shape import tuned_folders
from lmkiln.model.store import load_model

VERSION = 1
BATCH_TOKENS = 4096  # without gradients, this fits wherever the model does
GPU_BATCH_TOKENS = 16384  # a GPU is idle between the launches of smaller ones


def evaluate(
    model_folder: Path,
    shards: Path,
    tasks: Mapping[str, Task],
    out: Path,
    plan: Plan | None = None,
    chat: Path | None = None,
) -> None:
    """Score the model on the validation text and the tasks, and write the metrics to `out`.

    Each post-training stage that has left a model, in `chat` or beside it, adds its own scores.
    """
    streams = open_streams(shards, load_tokenizer(model_folder).hash)
    metrics = _score_model(model_folder, streams, tasks, plan)
    for stage, folder in tuned_folders(chat).items():
        detail(f"\nThe {stage} model:")
        tuned = _score_model(folder / "model", streams, tasks, plan)
        replies = read_versioned(folder / "metrics.json", VERSION)
        own = {name: replies[key] for name, key in HELD_OUT_METRICS[stage].items()}
        metrics[stage] = tuned | {HELD_OUT: own}
        detail(f"On held-out replies: {HEADLINES[stage]} {own[HEADLINES[stage]]:.4f}.")
    write_versioned(out, VERSION, metrics)


def _score_model(
    model_folder: Path,
    streams: Mapping[str, TokenStream],
    tasks: Mapping[str, Task],
    plan: Plan | None,
) -> dict[str, Any]:
    tokenizer = load_tokenizer(model_folder)
    model = load_model(model_folder, tokenizer.hash, torch.device("cpu"))
    texts = {name: ValidationText(x, tokenizer.end_of_text) for name, x in streams.items()}
    requests = [task_requests(tokenizer, name, task) for name, task in tasks.items()]
    scored = iter(score_parts(model, [*texts.values(), *requests], plan))
    by_text = {name: text.metrics(next(scored)) for name, text in texts.items()}
    scores = all_metrics(tasks, scored)
    metrics = _together([by_text[name] for name in validated_on(by_text)])
    sources = {name: own for name, own in by_text.items() if name not in ("", OWN_VALIDATION)}
    show_scores(scores)
    for name, own in sources.items():
        detail(f"{name}: loss {own['val_loss']:.4f}, {own['val_bpb']:.4f} bits per byte")
    detail(f"Validation loss {metrics['val_loss']:.4f}, {metrics['val_bpb']:.4f} bits per byte.")
    return {**metrics, **({"sources": sources} if sources else {}), **scores}


def _together(parts: list[Metrics]) -> Metrics:
    """Return the metrics of several texts as one. It is unweighted, so that mixtures compare."""
    if len(parts) == 1:
        return parts[0]
    columns = {key: [part[key] for part in parts] for key in parts[0]}
    return {
        "val_loss": statistics.fmean(columns["val_loss"], columns["val_tokens"]),
        "val_bpb": statistics.fmean(columns["val_bpb"], columns["val_bytes"]),
        "val_tokens": sum(columns["val_tokens"]),
        "val_bytes": sum(columns["val_bytes"]),
    }


def score(model: Model, stream: TokenStream, end_of_text: int | None = None) -> Metrics:
    """Score the validation text in fp32, on the model's own device."""
    text = ValidationText(stream, end_of_text)
    return text.metrics(text.score(model, PLAIN, Rank(model.device), lambda done: None))


@dataclass(frozen=True)
class ValidationText:
    """The validation text as a `Part`. Ranks share its windows.

    Each gives two sums: over the targets that are text, and over those that are end-of-text.
    """

    stream: TokenStream
    end_of_text: int | None = None  # by default, the model's last id
    name = "validation"
    compiles = True

    def __post_init__(self) -> None:
        if not self.stream.text_bytes or self.tokens < 1:
            raise LmkilnError("The validation tokens decode to no text. Raise data.val_tokens.")

    @property
    def tokens(self) -> int:
        return len(self.stream) - 1

    def first_losses(self, model: Model, execution: Execution) -> tuple[list[float], int]:
        windows = range(count_windows(self.stream, model.shape.context))
        inputs, targets = next(self._batches(model, execution, windows, lambda done: None))
        scored = min(self.tokens, targets.numel())
        return [model.loss(inputs, targets, execution).item() / scored], scored

    def score(
        self, model: Model, execution: Execution, rank: Rank, advance: Callable[[float], None]
    ) -> Scores:
        count = count_windows(self.stream, model.shape.context)
        windows = share(count, rank.index, rank.world_size)
        batches = self._batches(model, execution, windows, advance)
        end = model.shape.vocab_size - 1 if self.end_of_text is None else self.end_of_text
        sums = [torch.zeros(2, device=model.device)]
        for inputs, targets in batches:
            losses, ends = token_losses(model, inputs, targets, execution), targets.flatten() == end
            sums.append(torch.stack((losses.where(~ends, 0).sum(), losses.where(ends, 0).sum())))
        return [[Score([-nats]) for nats in torch.stack(sums).cpu().double().sum(0).tolist()]]

    def metrics(self, scores: Scores) -> Metrics:
        """Return the loss, and bits per byte, which leaves out end-of-text: it has no bytes."""
        (of_text, of_ends), n_bytes = scores[0], self.stream.text_bytes
        assert n_bytes
        return {
            "val_loss": -(of_text.total + of_ends.total) / self.tokens,
            "val_bpb": -of_text.total / math.log(2) / n_bytes,
            "val_tokens": self.tokens,
            "val_bytes": n_bytes,
        }

    def _batches(
        self, model: Model, execution: Execution, windows: range, advance: Callable[[float], None]
    ) -> Iterator[Batch]:
        context, device = model.shape.context, model.device
        size = max(1, (GPU_BATCH_TOKENS if device.type == "cuda" else BATCH_TOKENS) // context)
        batches = validation_batches(self.stream, context, windows, size, device)
        for index, (inputs, targets) in enumerate(batches, start=1):
            if execution.fixed_shapes:
                padding = (0, 0, 0, size - len(inputs))
                inputs, targets = F.pad(inputs, padding), F.pad(targets, padding, value=IGNORE)
            yield inputs, targets
            advance(min(1, index * size / len(windows)))
