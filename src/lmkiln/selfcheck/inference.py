"""Check evaluation and generation with a trained model, against plain PyTorch on the CPU."""

import io
import json
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkiln.data.task_items import Task
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.evaluation.validation import evaluate
from lmkiln.hardware.plan import Plan
from lmkiln.inference.decoding import Sampling, generate
from lmkiln.model.store import load_model
from lmkiln.selfcheck.runs import CURVE_TOLERANCE, require

TEXT = "A kiln fires clay, and clay keeps."  # fits the smallest context, at a token a byte
NEW_TOKENS = 16
LOGIT_TOLERANCE = 0.05  # by which a greedy token may trail the CPU's likeliest


def check_evaluation(
    folder: Path, shards: Path, val_loss: float, plan: Plan, _: Rank
) -> dict[str, Any]:
    """Evaluate the model. It must give the `val_loss` of its training, and the CPU's on a text."""
    out, tolerance = folder.with_name("evaluation.json"), CURVE_TOLERANCE[plan.precision]
    with redirect_stdout(io.StringIO()) as said:
        evaluate(folder, shards, {"text": Task(texts=[TEXT])}, out, plan)
    # Evaluation falls back from a wrong fast path, so only its warning shows the fault.
    warnings = [line for line in said.getvalue().splitlines() if line.startswith("warning:")]
    require(not warnings, " ".join(warnings))
    metrics: dict[str, Any] = json.loads(out.read_bytes())
    require(
        abs(metrics["val_loss"] - val_loss) <= tolerance,
        f"the validation loss is {metrics['val_loss']:.4f}, and training gave {val_loss:.4f}",
    )
    tokenizer = load_tokenizer(folder)
    ids = [tokenizer.end_of_text, *tokenizer.encode(TEXT)]
    loss = float(torch.nn.functional.cross_entropy(_cpu_logits(folder, ids), torch.tensor(ids[1:])))
    require(
        abs(metrics["text"]["loss"] - loss) <= tolerance,
        f"the loss on a task is {metrics['text']['loss']:.4f}, and the CPU gives {loss:.4f}",
    )
    return metrics


def check_generation(folder: Path, rank: Rank) -> list[int]:
    """Generate greedily through the cache. Each token must be the CPU's likeliest, or tie it."""
    tokenizer = load_tokenizer(folder)
    model, prompt = load_model(folder, tokenizer.hash, rank.device), tokenizer.encode(TEXT)
    drawn = list(islice(generate(model, prompt, Sampling(top_k=1)), NEW_TOKENS))
    for token, logits in zip(drawn, _cpu_logits(folder, prompt + drawn)[-NEW_TOKENS:], strict=True):
        require(
            bool(logits.max() - logits.median() > LOGIT_TOLERANCE),
            "the model finds every token as likely as another, so no draw could be wrong",
        )
        require(
            bool(logits[token] >= logits.max() - LOGIT_TOLERANCE),
            f"it drew id {token}, where the CPU's likeliest is {logits.argmax()}",
        )
    return drawn


@torch.no_grad()
def _cpu_logits(folder: Path, ids: list[int]) -> Tensor:
    """Compute logits [len(ids) - 1, vocab_size] on the CPU, in one forward pass."""
    model = load_model(folder, load_tokenizer(folder).hash, torch.device("cpu"))
    return model.logits(model(torch.tensor([ids[:-1]]))[0])
