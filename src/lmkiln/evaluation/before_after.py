"""The starting model beside each stage's, and the verdicts that only their scores can give."""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from lmkiln.evaluation.config import ANSWERS, GENERAL, MAIN_METRICS, START

FORGOTTEN = 0.1  # nats on general text, which is a perplexity a tenth higher
SHORT_WORDS, FEW_MATCH = 30, 0.25  # a longer reference is seldom matched, even by a right answer
FEW_END = 0.5
OWN_GENERAL = "general"  # a task of this name takes the place of lmkiln's general text
ANSWER_LABELS = {"exact_match": "exact match", "token_f1": "token F1", "ends_turn": "ends its turn"}

Scores = Mapping[str, Any]  # of one model
Table = dict[str, dict[str, float]]  # by row, and then by model


class Tuning(NamedTuple):
    """What a stage has already done against forgetting."""

    replays: bool
    has_adapters: bool


def table_of(models: Mapping[str, Scores]) -> Table:
    table: Table = {}
    for model, scores in models.items():
        for label, value in _rows(scores):
            table.setdefault(label, {})[model] = value
    return {label: row for label, row in table.items() if len(row) > 1}


def _rows(scores: Scores) -> Iterator[tuple[str, float]]:
    yield "held-out text: perplexity", _perplexity(scores["val_loss"])
    for name, own in _tasks(scores).items():
        if name == ANSWERS:
            yield from ((f"{name}: {label}", own[key]) for key, label in ANSWER_LABELS.items())
        elif "/" not in name:  # CORE's tasks have their mean
            key = next(key for key in MAIN_METRICS if key in own)
            key = "perplexity" if key == "loss" else key
            yield f"{name}: {key}", own[key]


def _tasks(scores: Scores) -> dict[str, Scores]:
    return {name: own for name, own in scores.items() if isinstance(own, dict) and "count" in own}


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 690))


def forgetting(models: Mapping[str, Scores], tunings: Mapping[str, Tuning]) -> dict[str, str]:
    """Judge the stage that did most harm, if the last model is worse in general than the first."""
    first, last = models[START], [*models.values()][-1]
    for name, key, harm in _harms(first, last):
        sign = 1 if key == "perplexity" else -1
        changes = {
            stage: sign * (models[stage][name][key] - models[before][name][key])
            for before, stage in pairwise(models)
        }
        stage = max(changes, key=changes.__getitem__)
        return {
            stage: f"has forgotten some of what it knew: {harm}. {_advice(stage, tunings[stage])}"
        }
    return {}


def _harms(first: Scores, last: Scores) -> Iterator[tuple[str, str, str]]:
    """Yield each task that got worse by more than noise, with its metric and a description."""
    for name, before in _tasks(first).items():
        after = last[name]
        if name in (GENERAL, OWN_GENERAL) and "loss" in before:
            if after["loss"] > before["loss"] + FORGOTTEN:
                change = f"{before['perplexity']:,.2f} to {after['perplexity']:,.2f}"
                yield name, "perplexity", f"its perplexity on general text rose from {change}"
        elif key := next((key for key in ("acc_norm", "acc") if key in before), None):
            noise = math.hypot(before[f"{key}_stderr"], after[f"{key}_stderr"])
            if "/" not in name and after[key] < before[key] - 2 * noise:
                yield (
                    name,
                    key,
                    f"its accuracy on {name} fell from {before[key]:.0%} to {after[key]:.0%}",
                )


def _advice(stage: str, tuning: Tuning) -> str:
    ways = [f"lower {stage}.lr"]
    adapters = f"train adapters with {'model' if stage == 'train' else stage}.lora_rank=16"
    if stage in ("train", "chat"):
        mix = "raise data.replay" if tuning.replays else "mix general text in with data.replay=0.25"
        ways.insert(0, mix)
        adapters += f" and {stage}.lr=3e-4"  # at their automatic rate, they may forget as much
    said = ", or ".join(ways + [adapters] * (not tuning.has_adapters))
    return f"{said[0].upper()}{said[1:]}."


def judge_answers(verdict: str, answers: Scores, references: Sequence[Collection[str]]) -> str:
    """Qualify the verdict on a chat's loss by its answers. `references` are their words."""
    count = answers["count"]
    matched, ended = (round(count * answers[key]) for key in ("exact_match", "ends_turn"))
    figures = (
        f"Held-out answers that match the reference: {matched} of {count} (token F1 "
        f"{answers['token_f1']:.2f}). That end their turn: {ended} of {count}."
    )
    loss = verdict.partition(": ")[2].rstrip(".")
    if not verdict.startswith("improved"):
        return f"{verdict} {figures}"
    if answers["ends_turn"] < FEW_END:
        return f"runs on, although {loss}. {figures} Raise chat.epochs, or add conversations."
    if (
        statistics.median(map(len, references)) <= SHORT_WORDS
        and answers["exact_match"] < FEW_MATCH
    ):
        return (
            f"answers differ from the references, although {loss}. {figures} Read them in the "
            "report: it may have learnt their form and not their facts."
        )
    return f"{verdict} {figures}"
