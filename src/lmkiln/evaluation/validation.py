"""Loss and bits per byte on the validation text, in fp32, stored with the tasks' scores."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from lmkiln.console import progress, say
from lmkiln.data.batches import Batch, count_windows, validation_batches
from lmkiln.data.shards import TokenStream, open_stream
from lmkiln.data.task_items import Task
from lmkiln.data.tokenizer import load_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.evaluation.tasks import score_task, show_scores
from lmkiln.files import write_versioned
from lmkiln.hardware.inference import inference_rank
from lmkiln.model.scoring import total_loss
from lmkiln.model.store import load_model
from lmkiln.model.transformer import Transformer

VERSION = 1
BATCH_TOKENS = 4096  # without gradients, this fits wherever the model does


def evaluate(model_folder: Path, shards: Path, tasks: Mapping[str, Task], out: Path) -> None:
    tokenizer = load_tokenizer(model_folder)
    model = load_model(model_folder, tokenizer.hash, inference_rank().device)
    metrics = score(model, open_stream(shards, tokenizer.hash))
    scores = {name: score_task(model, tokenizer, name, task) for name, task in tasks.items()}
    write_versioned(out, VERSION, metrics | scores)
    show_scores(scores)
    say(f"Validation loss {metrics['val_loss']:.4f}, {metrics['val_bpb']:.4f} bits per byte.")


def score(model: Transformer, stream: TokenStream) -> dict[str, float]:
    """Bits per byte divides the same nats by the text's bytes, so it compares across tokenizers."""
    if not stream.text_bytes:
        raise LmkilnError("The validation tokens stand for no text. Raise data.val_tokens.")
    nats, targets = total_loss(model, _batches(model, stream)), len(stream) - 1
    return {
        "val_loss": nats / targets,
        "val_bpb": nats / math.log(2) / stream.text_bytes,
        "val_tokens": targets,
        "val_bytes": stream.text_bytes,
    }


def _batches(model: Transformer, stream: TokenStream) -> Iterator[Batch]:
    context = model.shape.context
    windows, size = count_windows(stream, context), max(1, BATCH_TOKENS // context)
    batches = validation_batches(stream, context, range(windows), size, model.device)
    with progress("evaluate", windows) as report:
        for index, batch in enumerate(batches, start=1):
            yield batch
            report(min(windows, index * size))
