"""Scores on tasks, by lm-evaluation-harness's conventions or by CORE's."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from lmkiln.console import progress, table
from lmkiln.data.task_items import CORE, Task
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.evaluation.likelihood import Requests, likelihoods
from lmkiln.evaluation.parts import Score, Scores
from lmkiln.evaluation.requests import item_requests
from lmkiln.evaluation.scoring import score_parts
from lmkiln.hardware.plan import Plan
from lmkiln.model.build import Model

Metrics = dict[str, float]


def score_tasks(
    model: Model, tokenizer: Tokenizer, tasks: Mapping[str, Task], plan: Plan | None = None
) -> dict[str, Metrics]:
    """Score each task, on all of this machine's devices."""
    requests = [task_requests(tokenizer, name, task) for name, task in tasks.items()]
    return all_metrics(tasks, score_parts(model, requests, plan))


def score_task(model: Model, tokenizer: Tokenizer, name: str, task: Task) -> Metrics:
    """Score one task in fp32, on the model's own device."""
    requests = task_requests(tokenizer, name, task).requests
    with progress(name, len(requests)) as report:
        return task_metrics(task, likelihoods(model, requests, report))


def task_requests(tokenizer: Tokenizer, name: str, task: Task) -> Requests:
    return Requests(name, list(item_requests(tokenizer, task.first(None))))


def all_metrics(tasks: Mapping[str, Task], scores: Iterable[Scores]) -> dict[str, Metrics]:
    """Return each task's metrics, and the mean over CORE's tasks if there are any."""
    metrics = dict(zip(tasks, map(task_metrics, tasks.values(), scores), strict=True))
    if centred := [own["centred"] for own in metrics.values() if "centred" in own]:
        metrics[CORE] = {"centred_mean": statistics.fmean(centred), "count": len(centred)}
    return metrics


def task_metrics(task: Task, scores: Scores) -> Metrics:
    flat = [score for request in scores for score in request]
    if task.texts or task.conversations:
        losses = [-value for score in flat for value in score.log_probabilities]
        metrics = _perplexity(losses) | {"loss": statistics.fmean(losses)}
        if n_bytes := sum(len(text.encode()) for text in task.texts):
            metrics["bits_per_byte"] = math.fsum(losses) / math.log(2) / n_bytes
        return metrics | {"count": len(losses)}
    if task.choices or task.schemas:
        metrics = _accuracies(task, iter(flat))
    else:
        metrics = _mean("acc", [score.greedy for score in flat])
        if task.scoring == "harness":
            metrics |= _perplexity([-score.total for score in flat])
    if task.chance is not None:  # so that guessing scores 0
        metrics["centred"] = (metrics["acc"] - task.chance) / (1 - task.chance)
    return metrics | {"count": len(task)}


def _accuracies(task: Task, scores: Iterator[Score]) -> Metrics:
    """Return how often the right option is likeliest, by each way of allowing for its length."""
    right: dict[str, list[bool]] = {}
    items = [(x.choices, x.gold) for x in task.choices]
    for options, gold in items or [(x.context_options, x.gold) for x in task.schemas]:
        own = list(islice(scores, len(options)))
        tokens = [len(score.log_probabilities) for score in own]
        lengths = {"acc": tokens if task.scoring == "core" else [1] * len(own)}
        if task.choices and task.scoring == "harness":
            lengths |= {"acc_norm": list(map(len, options)), "acc_token_norm": tokens}
        for key, divisors in lengths.items():
            values = [score.total / n for score, n in zip(own, divisors, strict=True)]
            right.setdefault(key, []).append(values.index(max(values)) == gold)
    return {k: value for key, hits in right.items() for k, value in _mean(key, hits).items()}


def _mean(key: str, values: Sequence[float]) -> Metrics:
    mean, n = statistics.fmean(values), len(values)
    variance = math.fsum((value - mean) ** 2 for value in values) / max(1, n - 1)
    return {key: mean, f"{key}_stderr": math.sqrt(variance / n)}


def _perplexity(losses: Sequence[float]) -> Metrics:
    """Return the perplexity, with the mean loss's error carried through to first order."""
    mean, error = _mean("loss", losses).values()
    perplexity = math.exp(min(mean, 690))  # it stays a finite number, which JSON can hold
    return {"perplexity": perplexity, "perplexity_stderr": perplexity * error}


def show_scores(scores: Mapping[str, Metrics]) -> None:
    rows = [("task", "metric", "value", "standard error", "count")]
    for name, metrics in scores.items():
        for key, value in metrics.items():
            if key != "count" and not key.endswith("_stderr"):
                error = metrics.get(f"{key}_stderr")
                shown = "" if error is None else f"{error:.4f}"
                rows.append((name, key, f"{value:.4f}", shown, f"{metrics['count']:,}"))
    if scores:
        table(rows)
