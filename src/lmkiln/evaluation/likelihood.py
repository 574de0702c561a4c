"""How likely a model finds continuations of a context.

The continuations of one context share a row: the context once, then each of them, placed and masked
as if it stood alone. Rows are batched by length, and only scored positions reach the head.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from lmkiln.console import Report
from lmkiln.kernels.attention import Attend, inference_attention
from lmkiln.model.transformer import Transformer

BATCH_TOKENS = 2048
LOGIT_ROWS = 256

Request = tuple[list[int], list[list[int]]]  # a context, and continuations of it; none is empty


@dataclass
class Score:
    log_probabilities: list[float] = field(default_factory=list)  # of each token, in no order
    greedy: bool = True  # whether each was the likeliest

    @property
    def total(self) -> float:
        return sum(self.log_probabilities)


class _Row:
    def __init__(self, context: list[int]) -> None:
        self.start = len(context)
        self.tokens, self.positions = list(context), list(range(self.start))
        self.branches = [0] * self.start  # each continuation is a branch; all see branch 0
        self.scored: list[tuple[int, int, Score]] = []  # index in the row, target, and whose it is

    def add(self, continuation: list[int], score: Score) -> None:
        inputs, end = continuation[:-1], len(self.tokens)
        predicting = [self.start - 1, *range(end, end + len(inputs))]
        self.scored += [
            (n, token, score) for n, token in zip(predicting, continuation, strict=True)
        ]
        self.tokens += inputs
        self.positions += range(self.start, self.start + len(inputs))
        self.branches += [end] * len(inputs)


def likelihoods(
    model: Transformer, requests: Sequence[Request], report: Report
) -> list[list[Score]]:
    """`report` is told the progress as a count of requests."""
    scores = [[Score() for _ in continuations] for _, continuations in requests]
    rows = [
        row
        for request, own in zip(requests, scores, strict=True)
        for row in _rows(request, own, model.shape.context)
    ]
    rows.sort(key=lambda row: -len(row.tokens))
    start, done, work = 0, 0, sum(len(row.tokens) for row in rows)
    while start < len(rows):
        batch = rows[start : start + max(1, BATCH_TOKENS // len(rows[start].tokens))]
        _score(model, batch)
        start, done = start + len(batch), done + sum(len(row.tokens) for row in batch)
        report(len(requests) * done // work)
    return scores


def _rows(request: Request, scores: list[Score], limit: int) -> Iterator[_Row]:
    """What does not fit loses the start of its context, and is scored `limit` tokens at a time."""
    context, continuations = request
    shared = _Row(context)
    for continuation, score in zip(continuations, scores, strict=True):
        if len(context) + len(continuation) - 1 <= limit:
            if shared.scored and len(shared.tokens) + len(continuation) > 2 * limit:
                yield shared
                shared = _Row(context)
            shared.add(continuation, score)
            continue
        whole = context + continuation
        for start in range(len(context), len(whole), limit):
            end = min(len(whole), start + limit)
            row = _Row(whole[max(0, end - 1 - limit) : start])
            row.add(whole[start:end], score)
            yield row
    if shared.scored:
        yield shared


@torch.no_grad()
def _score(model: Transformer, rows: list[_Row]) -> None:
    def padded(lists: list[list[int]]) -> Tensor:
        return torch.tensor(
            [x + [0] * (len(lists[0]) - len(x)) for x in lists], device=model.device
        )

    positions, branches = padded([r.positions for r in rows]), padded([r.branches for r in rows])
    attends = {window: _attend(positions, branches, window) for window in set(model.windows)}
    hidden = model(
        padded([row.tokens for row in rows]),
        positions=positions,
        attends=[attends[window] for window in model.windows],
    )
    scored = [(n, *entry) for n, row in enumerate(rows) for entry in row.scored]
    for start in range(0, len(scored), LOGIT_ROWS):
        in_batch, in_row, tokens, scores = zip(*scored[start : start + LOGIT_ROWS], strict=True)
        logits = model.logits(hidden[list(in_batch), list(in_row)])
        targets = torch.tensor(tokens, device=model.device)
        chosen = logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(1)
        likeliest = logits.argmax(1) == targets
        for score, value, greedy in zip(scores, chosen.tolist(), likeliest.tolist(), strict=True):
            score.log_probabilities.append(value)
            score.greedy &= greedy


def _attend(positions: Tensor, branches: Tensor, window: int | None) -> Attend:
    keys, queries = branches[:, None, :], branches[:, :, None]
    allowed = ((keys == 0) | (keys == queries)).tril()
    if window is not None:
        allowed &= positions[:, :, None] - positions[:, None, :] < window
    return partial(inference_attention, allowed=allowed[:, None])
