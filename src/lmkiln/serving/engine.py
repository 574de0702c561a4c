"""One thread runs the model, a token of each reply in turn.

Replies are never batched together, so each is exactly what it would be alone.
"""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from lmkiln.console import warn
from lmkiln.plugins.plugin import describe_error
from lmkiln.serving.protocol import ApiError

ACTIVE_LIMIT = 8  # each has a key-value cache
QUEUE_LIMIT = 64  # active and waiting together

T = TypeVar("T")


class Reply(Generic[T]):
    """Pieces that the engine's thread makes, and the event loop reads."""

    def __init__(self, pieces: Iterable[T]) -> None:
        self._pieces, self._loop = iter(pieces), asyncio.get_running_loop()
        self._made: asyncio.Queue[T | ApiError | None] = asyncio.Queue()
        self.abandoned = False

    def step(self) -> bool:
        """Generate one piece, and return whether there is more to do."""
        piece: T | ApiError | None
        try:
            piece = None if self.abandoned else next(self._pieces, None)
        except Exception as error:  # such as a lack of memory; other replies go on
            warn(message := f"Generation failed: {type(error).__name__}: {error}")
            if description := describe_error(error):  # for the console alone
                warn(description)
            piece = ApiError(500, message)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._made.put_nowait, piece)
        return not isinstance(piece, ApiError | None)

    async def __aiter__(self) -> AsyncIterator[T]:
        while (piece := await self._made.get()) is not None:
            if isinstance(piece, ApiError):
                raise piece
            yield piece


class Engine:
    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[Reply[Any] | None] = queue.SimpleQueue()
        self._places = threading.BoundedSemaphore(QUEUE_LIMIT)
        self._closing = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, pieces: Iterable[T]) -> Reply[T]:
        if not self._places.acquire(blocking=False):
            raise ApiError(429, f"{QUEUE_LIMIT} requests are queued already.", code="queue_full")
        self._waiting.put(reply := Reply(pieces))
        return reply

    def close(self) -> None:
        self._closing = True
        self._waiting.put(None)
        self._thread.join()

    def _work(self) -> None:
        active: deque[Reply[Any]] = deque()
        while not self._closing:
            if not active or (len(active) < ACTIVE_LIMIT and not self._waiting.empty()):
                if new := self._waiting.get():
                    active.appendleft(new)
            elif (reply := active.popleft()).step():
                active.append(reply)
            else:
                self._places.release()
