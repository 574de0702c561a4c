"""How likely a model finds continuations of a context.

The continuations of one context share a row: the context once, then each of them, placed and masked
as if it stood alone. Rows are batched by length, and only scored positions reach the head.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

import torch
from torch import Tensor

from lmkiln.console import Report
from lmkiln.distributed.ranks import Rank
from lmkiln.evaluation.scoring import Score, Scores
from lmkiln.kernels.attention import Attend, inference_attention
from lmkiln.kernels.block import gathered
from lmkiln.model.protocol import PLAIN, Execution, Model

BATCH_TOKENS = 2048
GPU_BATCH_TOKENS = 8192
LOGIT_ROWS = 256
FIRST_ROWS = 64  # among which a first batch is found, to check a precision on

Request = tuple[list[int], list[list[int]]]  # a context, and continuations of it; none is empty


class _Row:
    def __init__(self, context: list[int]) -> None:
        self.start = len(context)
        self.tokens, self.positions = list(context), list(range(self.start))
        self.branches = [0] * self.start  # each continuation is a branch; all see branch 0
        self.parents = list(range(-1, self.start - 1))  # the index of each token's predecessor
        self.scored: list[tuple[int, int, Score]] = []  # index in the row, target, and whose it is

    def add(self, continuation: list[int], score: Score) -> None:
        inputs, end = continuation[:-1], len(self.tokens)
        predicting = [self.start - 1, *range(end, end + len(inputs))]
        self.scored += [
            (n, token, score) for n, token in zip(predicting, continuation, strict=True)
        ]
        self.tokens += inputs
        self.parents += predicting[:-1]
        self.positions += range(self.start, self.start + len(inputs))
        self.branches += [end] * len(inputs)


def likelihoods(model: Model, requests: Sequence[Request], report: Report) -> Scores:
    """Score them all in fp32. `report` is told the progress as a count of requests."""
    rank, count = Rank(model.device), len(requests)
    return Requests("", requests).score(model, PLAIN, rank, lambda done: report(int(done * count)))


@dataclass(frozen=True)
class Requests:
    """A task's requests as a `Part`. Ranks share its rows, so even one long text is divided."""

    name: str
    requests: Sequence[Request]
    compiles = False

    @cached_property
    def tokens(self) -> int:
        return sum(len(context) + sum(map(len, endings)) for context, endings in self.requests)

    def first_losses(self, model: Model, execution: Execution) -> tuple[list[float], int]:
        scores = self._blank_scores()
        rows = list(islice(self._all_rows(scores, model), FIRST_ROWS))
        _score(model, next(_batches(rows, model.device)), execution)
        return [-x for own in scores for score in own for x in score.log_probabilities], 1

    def score(
        self, model: Model, execution: Execution, rank: Rank, advance: Callable[[float], None]
    ) -> Scores:
        scores = self._blank_scores()
        rows = list(self._all_rows(scores, model))[rank.index :: rank.world_size]
        done, work = 0, sum(len(row.tokens) for row in rows)
        for batch in _batches(rows, model.device):
            _score(model, batch, execution)
            done += sum(len(row.tokens) for row in batch)
            advance(done / work)
        return scores

    def _blank_scores(self) -> Scores:
        return [[Score() for _ in continuations] for _, continuations in self.requests]

    def _all_rows(self, scores: Scores, model: Model) -> Iterator[_Row]:
        for request, own in zip(self.requests, scores, strict=True):
            if model.shape.traits.takes_masks:
                yield from _rows(request, own, model.shape.context)
                continue
            # A user's own model takes no mask, so each continuation has a row to itself.
            for continuation, score in zip(request[1], own, strict=True):
                yield from _rows((request[0], [continuation]), [score], model.shape.context)


def _batches(rows: list[_Row], device: torch.device) -> Iterator[list[_Row]]:
    """Batch the rows from the longest to the shortest, so that each needs little padding."""
    tokens = GPU_BATCH_TOKENS if device.type == "cuda" else BATCH_TOKENS
    rows, start = sorted(rows, key=lambda row: -len(row.tokens)), 0
    while start < len(rows):
        end = start + max(1, tokens // len(rows[start].tokens))
        yield rows[start:end]
        start = end


def _rows(request: Request, scores: list[Score], limit: int) -> Iterator[_Row]:
    """Lay out a request as rows.

    What does not fit loses the start of its context, and is scored `limit` tokens at a time.
    """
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
def _score(model: Model, rows: list[_Row], execution: Execution) -> None:
    def padded(lists: list[list[int]]) -> Tensor:
        return torch.tensor(
            [x + [0] * (len(lists[0]) - len(x)) for x in lists], device=model.device
        )

    layout: dict[str, object] = {}
    if model.shape.traits.takes_masks:
        places, branches = padded([r.positions for r in rows]), padded([r.branches for r in rows])
        attends = {window: _attend(places, branches, window) for window in set(model.windows)}
        layout = {"positions": places, "attends": [attends[window] for window in model.windows]}
        shift = partial(gathered, parents=padded([row.parents for row in rows]))
        layout["shifts"] = [shift] * (1 + model.shape.layers)
    hidden = model(padded([row.tokens for row in rows]), execution, **layout)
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
