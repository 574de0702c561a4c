"""One step of decoding on the device: a token goes into each row, and the next is drawn.

The step leaves its own next input on the device. While the same sequences go on, the host only
replays one graph and reads the tokens.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lmkiln.hardware.graphs import CudaRecorder, Graphs
from lmkiln.inference.runtime import Runtime
from lmkiln.inference.sampling import TEMPERATURES, Bias, Filters, Sampling, draw
from lmkiln.model.cache import Cache

ALTERNATIVES = 20  # the most tokens whose log-probabilities can be given beside the drawn one's
FEWEST_RANKS = 64


class NotFinite(ArithmeticError):
    """The model's logits overflowed, or are not numbers."""


class LogProbs(NamedTuple):
    """A token's log-probability and the likeliest ids', before any bias or temperature."""

    own: float
    likeliest: dict[int, float]


@dataclass(eq=False)
class Generation:
    """A prompt to continue, and the tokens that it has been given so far."""

    prompt: list[int]  # never empty
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: frozenset[int] = frozenset()
    biases: list[Bias] = field(default_factory=list)
    wants_logprobs: bool = False
    on_token: Callable[[], None] = lambda: None  # called while the device works on the next

    tokens: list[int] = field(default_factory=list)  # with the one that stopped it
    logprobs: list[LogProbs] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    forgotten: int = 0  # leading tokens that the model no longer sees

    @property
    def seen(self) -> list[int]:
        return (self.prompt + self.tokens)[self.forgotten :]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens) - self.forgotten

    @cached_property
    def key(self) -> int:
        return self.sampling.key

    def end(self) -> None:
        """Generate no more."""
        self.finish_reason = self.finish_reason or "stop"
        self.on_token = lambda: None  # a cycle through it would keep the decoder's memory


class _Work(NamedTuple):
    """What a step must do for the most demanding of its rows. Each value has its own graph."""

    rows: int
    draws: bool  # or all take the likeliest
    ranks: int
    biased: bool
    scored: bool


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Batch:
    def __init__(self, runtime: Runtime, cache: Cache, vocab_size: int, most_rows: int) -> None:
        """`vocab_size` is the tokenizer's, since a pretrained model may have unused ids."""
        self.runtime, self.cache, self.vocab_size = runtime, cache, vocab_size
        self.graphs = Graphs(CudaRecorder() if runtime.way.replayed else None, small=True)
        # The graphs read these, even if the model moves to another device in mid-reply.
        self._weights = [
            x.data for _, x in (*runtime.model.named_parameters(), *runtime.model.named_buffers())
        ]
        self.rows: Mapping[int, Generation] = {}
        zeros = partial(torch.zeros, most_rows, device=runtime.model.device)
        self._integers = [zeros(dtype=torch.long) for _ in range(5)]  # `load` says what they hold
        self._reals, alternatives = [zeros(), zeros()], min(ALTERNATIVES, vocab_size)
        self._likeliest, self._logprobs = (
            zeros(alternatives, dtype=torch.long),
            zeros(1 + alternatives),
        )
        self._bias = zeros(0)  # it gets its columns when they are needed

    @torch.inference_mode(False)  # the bias is also written outside that mode
    def load(self, rows: Mapping[int, Generation], size: int, spare_position: int) -> None:
        """Decode these rows from now on. The others below `size` write at the spare position."""
        self.rows, vocab_size = dict(rows), self.vocab_size
        integers, reals = [(0, spare_position, 0, 0, 0)] * size, [(0.0, 1.0)] * size
        for row, x in rows.items():
            last, key = (x.tokens or x.prompt)[-1], x.key + len(x.tokens)
            integers[row] = last, x.length - 1, key, x.sampling.ranks(vocab_size), 1
            reals[row] = min(x.sampling.temperature, TEMPERATURES[1]), x.sampling.top_p
        columns = *torch.tensor(integers).T, *torch.tensor(reals, dtype=torch.float32).T
        for place, column in zip((*self._integers, *self._reals), columns, strict=True):
            place[:size] = column.to(place.device)
        ranks = max(x.sampling.ranks(vocab_size) for x in rows.values())
        self._work = _Work(
            size,
            draws=any(x.sampling.temperature for x in rows.values()),
            ranks=ranks and min(vocab_size, max(FEWEST_RANKS, power_of_two(ranks))),
            biased=any(x.biases for x in rows.values()),
            scored=any(x.wants_logprobs for x in rows.values()),
        )
        if self._work.biased and not self._bias.numel():
            self._bias = self._bias.new_zeros(len(self._bias), vocab_size)
        self._bias[:size] = 0

    def launch(self, length: int) -> None:
        """Start a step, in which no row sees more than `length` tokens."""
        for row, x in self.rows.items() if self._work.biased else ():
            if x.biases:
                self._bias[row].copy_(torch.as_tensor(sum(bias(x.tokens) for bias in x.biases)))
        self.graphs.run(self._step, self._work, length)

    def read(self) -> list[int]:
        """Wait for the step, and return each row's token."""
        tokens: list[int] = self._integers[0][: self._work.rows].tolist()
        if -1 in tokens:
            raise NotFinite
        return tokens

    def read_logprobs(self) -> list[LogProbs]:
        if not self._work.scored:
            return []
        values, ids = (x[: self._work.rows].tolist() for x in (self._logprobs, self._likeliest))
        return [
            LogProbs(own, dict(zip(likeliest, others, strict=True)))
            for (own, *others), likeliest in zip(values, ids, strict=True)
        ]

    def _step(self, work: _Work, length: int) -> None:
        with self.runtime.running():
            self._decode_and_draw(work, length)

    def _decode_and_draw(self, work: _Work, length: int) -> None:
        tokens, positions, keys, ranks, in_use = (x[: work.rows] for x in self._integers)
        execution, raw = self.runtime.execution, self.cache.decode(tokens, positions, length)
        logits = raw[:, : self.vocab_size]
        if work.biased:
            logits = logits + self._bias[: work.rows]
        if work.draws:
            temperature, top_p = (x[: work.rows] for x in self._reals)
            drawn = draw(logits, Filters(temperature, top_p, ranks, keys), work.ranks, execution)
        else:
            drawn = logits.argmax(1)
        if work.scored:
            logprobs = raw.log_softmax(1)
            values, ids = logprobs[:, : self.vocab_size].topk(self._likeliest.size(1))
            self._logprobs[: work.rows] = torch.cat((logprobs.gather(1, drawn[:, None]), values), 1)
            self._likeliest[: work.rows] = ids
        execution.fuse(_advance)(tokens, positions, keys, in_use, drawn, raw.amax(1))


def _advance(
    tokens: Tensor, positions: Tensor, keys: Tensor, in_use: Tensor, drawn: Tensor, highest: Tensor
) -> None:
    """Make the drawn tokens the next input. A row whose logits are not finite gets -1."""
    tokens.copy_(drawn.where(highest.isfinite(), -1) * in_use)
    positions.add_(in_use)
    keys.add_(1)
