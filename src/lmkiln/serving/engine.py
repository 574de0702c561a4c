"""One thread runs the decoder for all requests, and hands their pieces to the event loop."""

import asyncio
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress

from lmkiln.console import warn
from lmkiln.inference.decoding import Decoder
from lmkiln.plugins.plugin import describe_error
from lmkiln.serving.choices import Choice, Piece
from lmkiln.serving.protocol import ApiError

QUEUE_LIMIT = 256  # open requests
STREAM_SECONDS = 0.05  # between deliveries. Each wakes the event loop, which delays decoding


class Reply:
    """A request's pieces, which the engine's thread makes and the event loop reads."""

    def __init__(self, choices: Sequence[Choice], *, is_streamed: bool) -> None:
        self.choices, self.is_streamed, self.abandoned = choices, is_streamed, False
        self.is_done = False
        self._loop, self._unsent, self._has_sent = asyncio.get_running_loop(), list[Piece](), False
        self._sent: asyncio.Queue[list[Piece] | ApiError | None] = asyncio.Queue()

    def gather(self, read: Callable[[Choice], list[Piece]]) -> None:
        try:
            if not self.abandoned:
                self._unsent += [piece for choice in self.choices for piece in read(choice)]
        except Exception as error:  # other requests go on
            self.fail(error)

    def deliver(self, is_due: bool) -> None:
        is_last = self.abandoned or all(choice.is_done for choice in self.choices)
        if self._unsent and (is_last or (self.is_streamed and (is_due or not self._has_sent))):
            self._send(self._unsent)
            self._unsent, self._has_sent = [], True
        if is_last:
            self._end(None)

    def fail(self, error: Exception) -> None:
        if not isinstance(error, ApiError):
            warn(message := f"Generation failed: {type(error).__name__}: {error}")
            if description := describe_error(error):  # for the console alone
                warn(description)
            error = ApiError(500, message)
        self._end(error)

    def _end(self, error: ApiError | None) -> None:
        for choice in self.choices:
            choice.completion.generation.end()
        self.is_done = True
        self._send(error)

    def _send(self, item: list[Piece] | ApiError | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._sent.put_nowait, item)

    async def __aiter__(self) -> AsyncIterator[list[Piece]]:
        while (pieces := await self._sent.get()) is not None:
            if isinstance(pieces, ApiError):
                raise pieces
            yield pieces


class Engine:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._arrivals: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        self._places = threading.BoundedSemaphore(QUEUE_LIMIT)

    def submit(self, reply: Reply) -> None:
        if not self._places.acquire(blocking=False):
            raise ApiError(429, f"{QUEUE_LIMIT} requests are queued already.", code="queue_full")
        self._arrivals.put(reply)

    def close(self) -> None:
        self._arrivals.put(None)

    def work(self) -> None:
        """Answer requests until `close`.

        Call it in the thread that loaded the model. Another would start a second team of OpenMP
        threads, which makes them all sleep between operators, and halves the speed on a CPU.
        """
        replies, due = list[Reply](), 0.0
        while True:
            while not replies or not self._arrivals.empty():
                if (new := self._arrivals.get()) is None:
                    return
                new.gather(Choice.start)
                replies.append(new)
            try:
                self.decoder.step()
            except Exception as error:  # such as a lack of memory; later requests are served
                for reply in replies:
                    reply.fail(error)
            if is_due := (now := time.monotonic()) >= due:
                due = now + STREAM_SECONDS
            for reply in replies:
                if not reply.is_done:
                    reply.gather(Choice.poll)
                if not reply.is_done:
                    reply.deliver(is_due)
                if reply.is_done:
                    self._places.release()
            replies = [reply for reply in replies if not reply.is_done]
