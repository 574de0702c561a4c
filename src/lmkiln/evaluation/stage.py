"""The evaluate stage: score each of a run's models, and compare them."""

import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lmkiln.console import detail
from lmkiln.data.config import OWN_VALIDATION, REPLAY
from lmkiln.data.corpus.demo import general_text
from lmkiln.data.shards.format import TokenStream, open_streams, validated_on
from lmkiln.data.task_items import Task
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.evaluation.answers import score_answers, words_of
from lmkiln.evaluation.before_after import OWN_GENERAL, Tuning, forgetting, judge_answers, table_of
from lmkiln.evaluation.config import (
    ANSWERS,
    COMPARED,
    GENERAL,
    HELD_OUT,
    HELD_OUT_METRICS,
    JUDGED,
    START,
)
from lmkiln.evaluation.scoring import score_parts
from lmkiln.evaluation.tasks import Metrics, all_metrics, show_scores, task_requests
from lmkiln.evaluation.validation import ValidationText
from lmkiln.files import read_versioned, write_versioned
from lmkiln.hardware.plan import Plan
from lmkiln.inference.questions import read_questions
from lmkiln.model.bases import WEIGHTS, reference_in
from lmkiln.model.shape import base_shape, read_shape, tuned_folders
from lmkiln.model.store import load_model, load_weights, save_changes

VERSION = 1


def evaluate(
    model_folder: Path,
    shards: Path,
    tasks: Mapping[str, Task],
    out: Path,
    plan: Plan | None = None,
    chat: Path | None = None,
    base: Path | None = None,
) -> None:
    """Score the model on the validation text and the tasks, and write the metrics to `out`.

    Each post-training stage that has left a model, in `chat` or beside it, adds its own scores. So
    does the starting model, if `base` has one, and then all are scored on general text too.
    """
    streams, tuned = open_streams(shards, load_tokenizer(model_folder).hash), tuned_folders(chat)
    folders = {"train": model_folder} | {stage: own / "model" for stage, own in tuned.items()}
    tunings = {x: Tuning(REPLAY in streams, bool(reference_in(own))) for x, own in folders.items()}
    questions = (
        [x for x in read_questions(tuned["chat"]) if "tokens" in x] if "chat" in tuned else []
    )
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as temporary:
        if base and base_shape(base):
            folders = {START: _starting_model(base, model_folder, Path(temporary)), **folders}
            if not load_weights(model_folder / WEIGHTS):  # it is the start, with no changes
                del folders["train"]
            if OWN_GENERAL not in tasks:
                tasks = {GENERAL: Task(texts=general_text()), **tasks}
        models = {}
        for name, folder in folders.items():
            detail(f"\nThe {name} model:")
            models[name] = _score_model(folder, streams, tasks, plan)
            models[name] |= {ANSWERS: score_answers(folder, questions)} if questions else {}

    metrics = dict(models.get("train") or models[START])
    trained = {x: read_versioned(folder / "metrics.json", VERSION) for x, folder in tuned.items()}
    for stage, own in trained.items():
        held_out = {name: own[key] for name, key in HELD_OUT_METRICS[stage].items()}
        metrics[stage] = models[stage] | {HELD_OUT: held_out}
    verdicts = forgetting(models, tunings) if START in models else {}
    if questions:
        references = [words_of(question["reference"]) for question in questions]
        said = judge_answers(trained["chat"]["verdict"], models["chat"][ANSWERS], references)
        verdicts["chat"] = " Apart from that: ".join(filter(None, (verdicts.get("chat"), said)))
    added = {COMPARED: table_of(models), JUDGED: verdicts}
    write_versioned(out, VERSION, metrics | {key: own for key, own in added.items() if own})


def _starting_model(base: Path, trained: Path, folder: Path) -> Path:
    """Return the base at the trained model's context, so that both read the same windows."""
    if (shape := read_shape(trained)).is_custom:
        return base
    tokenizer = load_tokenizer(base)
    save_changes(shape, {}, base, tokenizer.hash, folder)
    tokenizer.save(folder)
    return folder


def _score_model(
    model_folder: Path,
    streams: Mapping[str, TokenStream],
    tasks: Mapping[str, Task],
    plan: Plan | None,
) -> dict[str, Any]:
    tokenizer = load_tokenizer(model_folder)
    model = load_model(model_folder, tokenizer.hash, torch.device("cpu"))
    texts = {k: ValidationText(x, tokenizer.end_of_text) for k, x in streams.items() if k != REPLAY}
    requests = [task_requests(tokenizer, name, task) for name, task in tasks.items()]
    scored = iter(score_parts(model, [*texts.values(), *requests], plan))
    by_text = {name: text.metrics(next(scored)) for name, text in texts.items()}
    scores = all_metrics(tasks, scored)
    metrics = _together([by_text[name] for name in validated_on(by_text)])
    sources = {name: own for name, own in by_text.items() if name not in ("", OWN_VALIDATION)}
    show_scores(scores, detail)  # the run ends with a summary of them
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
