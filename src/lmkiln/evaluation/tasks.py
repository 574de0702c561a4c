"""Score tasks, by lm-evaluation-harness's conventions or by CORE's."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import cast

from lmkiln.console import progress, say, table
from lmkiln.data.task_items import CORE, Task
from lmkiln.data.tokenizer.template import ChatTemplate, Message, shared_start
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.evaluation.likelihood import Request, Requests, likelihoods
from lmkiln.evaluation.scoring import Score, Scores, score_parts
from lmkiln.hardware.plan import Plan
from lmkiln.model.protocol import Model

Metrics = dict[str, float]


def task_requests(tokenizer: Tokenizer, name: str, task: Task) -> Requests:
    """Tokenize a task's items, in order. A schema gives one request for each of its contexts."""
    task = task.first(None)
    item_requests = _core_requests if task.scoring == "core" else _harness_requests
    requests = list(item_requests(tokenizer, task))
    for text in task.texts:
        requests.append((tokenizer.begin or [tokenizer.end_of_text], [tokenizer.encode(text)]))
    if conversations := cast(list[list[Message]], task.conversations):
        for whole in map(ChatTemplate(tokenizer).tokenize, conversations):
            requests += [
                (whole.ids[: x.start], [whole.ids[x.start : x.stop]]) for x in whole.replies
            ]
    return Requests(name, requests)


def _continuations(task: Task) -> list[tuple[str, str]]:
    """Return contexts and their answers. A passage's answer is its last word."""
    pairs = [(item.context, item.continuation) for item in task.continuations]
    return pairs + [passage.rpartition(" ")[::2] for passage in task.passages]


def _harness_requests(tokenizer: Tokenizer, task: Task) -> Iterator[Request]:
    """As lm-evaluation-harness does: encode both parts together, and cut after the context."""

    def request(context: str, answers: Sequence[str]) -> Request:
        encode, endings = tokenizer.encode, [task.delimiter + answer for answer in answers]
        ids = encode(context.rstrip())  # trailing spaces go to the continuation
        cut = [encode(context + text)[len(ids) :] or encode(text) for text in endings]
        return tokenizer.begin + ids or [tokenizer.end_of_text], cut

    yield from (request(item.query, item.choices) for item in task.choices)
    for schema in task.schemas:
        yield from (request(context, [schema.continuation]) for context in schema.context_options)
    yield from (request(context, [answer]) for context, answer in _continuations(task))


def _core_requests(tokenizer: Tokenizer, task: Task) -> Iterator[Request]:
    """As nanochat does: encode whole texts after a leading token, and cut where they differ."""
    start = tokenizer.begin or [tokenizer.end_of_text]

    def encode(context: str, answer: str) -> list[int]:
        return start + tokenizer.encode(context + task.delimiter + answer)

    for item in task.choices:
        cut = _cut(texts := [encode(item.query, choice) for choice in item.choices])
        yield texts[0][:cut], [ids[cut:] for ids in texts]
    for schema in task.schemas:
        texts = [encode(context, schema.continuation) for context in schema.context_options]
        length = _cut([ids[::-1] for ids in texts])
        yield from ((ids[:-length], [ids[-length:]]) for ids in texts)
    for context, answer in _continuations(task):
        question = start + tokenizer.encode((context.strip() + task.delimiter).strip())
        cut = _cut([[*question, -1], whole := encode(context.strip(), answer)])
        yield whole[:cut], [whole[cut:]]


def _cut(texts: list[list[int]]) -> int:
    """Count the leading tokens that all have in common, leaving one at least on either side."""
    return max(1, min(shared_start(*texts), min(map(len, texts)) - 1))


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
    """Return how often the right option is likeliest, under each length normalization."""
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


def show_scores(scores: Mapping[str, Metrics], show: Callable[[str], None] = say) -> None:
    rows = [("task", "metric", "value", "standard error", "count")]
    for name, metrics in scores.items():
        for key, value in metrics.items():
            if key != "count" and not key.endswith("_stderr"):
                error = metrics.get(f"{key}_stderr")
                shown = "" if error is None else f"{error:.4f}"
                rows.append((name, key, f"{value:.4f}", shown, f"{metrics['count']:,}"))
    if scores:
        table(rows, show)
