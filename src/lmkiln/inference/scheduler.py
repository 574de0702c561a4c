"""Decide which generations are decoded together, within the cache's memory.

They are served in order of arrival. The cache is a rectangle of rows and positions, which grows as
needed. If it cannot grow, the latest generations go back to waiting, and their tokens are read
again later. That changes no reply, since a draw depends only on the seed and the tokens before it.
"""

from collections import deque
from itertools import chain, islice

from lmkiln.inference.batch import Batch, Generation, power_of_two
from lmkiln.inference.rows import EMPTY, Rows
from lmkiln.inference.runtime import Runtime
from lmkiln.model.cache import new_cache

MOST_ROWS, MOST_ROWS_REPLAYED = 64, 256
SHORTEST = 256  # positions in a row


class Scheduler:
    def __init__(
        self, runtime: Runtime, vocab_size: int, context: int, memory: int, kept_rows: int = 1
    ) -> None:
        """The cache takes at most `memory` bytes, or what one sequence needs if that is more.

        If there is room, it has at least `kept_rows`, for the conversations that may go on.
        """
        self.runtime, self.context = runtime, context
        self.kept_rows = max(kept_rows, 1 + runtime.way.compiled)  # a size of 1 is compiled apart
        with runtime.running():
            cache = new_cache(runtime.model, context, runtime.execution)
        self.most_rows = MOST_ROWS_REPLAYED if runtime.way.replayed else MOST_ROWS
        self.most_tokens = memory // max(1, cache.token_bytes)
        self.rows, self.batch = Rows(cache), Batch(runtime, cache, vocab_size, self.most_rows)
        self.running: dict[Generation, int] = {}  # each one's row, in order of arrival
        self.waiting: deque[Generation] = deque()
        shape = runtime.model.shape
        self._document_start = shape.end_of_text if shape.has_boundaries else None
        self._longest, self._must_arrange = 0, False

    def add(self, generation: Generation) -> None:
        self.waiting.append(generation)
        self._must_arrange = True

    def unfinished(self) -> list[Generation]:
        return [x for x in (*self.running, *self.waiting) if not x.finish_reason]

    def step(self) -> None:
        """Collect the tokens of the step before, and start the next."""
        advanced = self._collect() if self.running else []
        if self._must_arrange or self._longest > self.rows.length:
            with self.runtime.running():
                self._arrange()
        if self.running:
            replayed = self.runtime.way.replayed
            self.batch.launch(self._rounded(self._longest) if replayed else self._longest)
        for generation in advanced:
            generation.on_token()

    def _collect(self) -> list[Generation]:
        tokens, logprobs = self.batch.read(), self.batch.read_logprobs()
        advanced, self._longest = [], self._longest + 1
        for x, row in list(self.running.items()):
            if x.finish_reason:  # its caller has ended it
                self._release(x, x.seen)
                continue
            advanced.append(x)
            x.tokens.append(token := tokens[row])
            if x.wants_logprobs:
                x.logprobs.append(logprobs[row])
            if token in x.stop_ids or len(x.tokens) >= x.max_tokens:
                x.finish_reason = "stop" if token in x.stop_ids else "length"
                self._release(x, x.seen[:-1])
            elif token == self._document_start or x.length > self.context:
                self._release(x, x.seen[:-1])  # it starts again, with less of its past
                self.waiting.appendleft(x)
        return advanced

    def _release(self, generation: Generation, held: list[int]) -> None:
        self.rows.note(self.running.pop(generation), held)
        self._must_arrange = True

    def _arrange(self) -> None:
        """Give rows to the generations that fit, and read the new ones' prompts."""
        chosen = self._choose()
        for x in reversed(list(self.running)[len(chosen) :]):
            self._release(x, x.seen[:-1])
            self.waiting.appendleft(x)
        self._must_arrange = False
        if not chosen:
            self.waiting.clear()
            self._longest = 0
            return
        size, self._longest = self._batch_size(len(chosen)), max(x.length for x in chosen)
        self._move_below(size)
        self._make_room(power_of_two(size), self._rounded(self._longest))
        # A prompt's last token is left to the step, which is the only place that draws.
        new = chosen[len(self.running) :]
        rows = self.rows.fill([x.seen[:-1] for x in new], set(self.running.values()))
        self.running.update(zip(new, rows, strict=True))
        while self.waiting and (self.waiting[0] in self.running or self.waiting[0].finish_reason):
            self.waiting.popleft()
        self._move_below(size)
        self.rows.tokens[:size, -1] = EMPTY  # the spare position
        self.batch.load({row: x for x, row in self.running.items()}, size, self.rows.length - 1)

    def _choose(self) -> list[Generation]:
        """Return the earliest generations that fit together."""
        chosen, longest = list[Generation](), 0
        waiting = (self._trimmed(x) for x in self.waiting if not x.finish_reason)
        for x in islice(chain(self.running, waiting), self.most_rows):
            longest = max(longest, x.length)
            if chosen and power_of_two(len(chosen) + 1) * self._rounded(longest) > self.most_tokens:
                break
            chosen.append(x)
        return chosen

    def _trimmed(self, x: Generation) -> Generation:
        """Forget what precedes the document, and what does not fit.

        A prompt keeps a whole context. A reply that has filled it keeps half, to have room again.
        """
        if x.length > self.context:
            x.forgotten += x.length - (max(1, self.context // 2) if x.tokens else self.context)
        if self._document_start is not None and self._document_start in (seen := x.seen):
            x.forgotten += len(seen) - 1 - seen[::-1].index(self._document_start)
        return x

    def _move_below(self, size: int) -> None:
        """Move the running generations into the first `size` rows, which are the ones decoded."""
        free = (row for row in range(size) if row not in self.running.values())
        for x, row in self.running.items():
            if row >= size:
                self.rows.note(row, x.seen[:-1])
                self.running[x] = next(free)
                self.rows.swap(row, self.running[x])

    def _make_room(self, count: int, length: int) -> None:
        """Resize the cache to at least that, and keep as much more as the memory allows."""
        if count <= self.rows.count and length <= self.rows.length:
            return
        length = max(
            length, self.rows.length if count * self.rows.length <= self.most_tokens else 0
        )
        count = max(count, min(max(self.rows.count, self.kept_rows), self.most_tokens // length))
        self.rows.resize(count, length)
        self.batch.graphs.reset()

    def _batch_size(self, count: int) -> int:
        """Each size has its own graph, so a GPU decodes a few rows that are not in use."""
        return power_of_two(count) if self.runtime.way.replayed else count

    def _rounded(self, length: int) -> int:
        return min(self.context, max(SHORTEST, power_of_two(length)))
