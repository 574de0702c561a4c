"""Replay the parts of a step as CUDA graphs, so that a GPU does not wait for Python.

A graph repeats the kernels that a function launched, on the same addresses, and runs none of its
Python. So whatever changes between two calls must be a tensor's value, or one of the arguments.
"""

import gc
import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lmkiln.hardware.process import is_out_of_memory

T = TypeVar("T")
Run = Callable[..., Any]  # calls a function with the arguments that follow it, or replays that
MOST_CHANGES = 8  # of the state that graphs depend on, after which they are given up


def call(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause Python's garbage collector: freeing an older graph during a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaRecorder:
    """Its graphs share one pool of memory, so they must be replayed one at a time."""

    def __init__(self) -> None:
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], T]) -> T:
        """Run the work on the capturing stream, for which libraries keep memory of their own."""
        torch.cuda.empty_cache()  # one stream cannot use what another has freed
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                return work()
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Record the work without running it. Returns its replay, and its output tensor."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(self.stream), _no_collection():
            # Other threads may go on using CUDA, as the one that reads batches does.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                result = work()
            except BaseException:
                with suppress(RuntimeError):  # its error would hide the cause
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph.replay, result

    def start_over(self) -> None:
        """Take a new pool, since one whose last graph was freed cannot be used again."""
        self.pool = torch.cuda.graph_pool_handle()


class Graphs:
    """Runs a function plainly at its first call, captures it at its second, and then replays it.

    Tensor arguments are copied to where the graph reads them. Other shapes, or other values of the
    remaining arguments, get a graph of their own. `state` returns all else that the functions read
    and that may change: when it does, they are captured anew. Unless the functions are `small` in
    memory, room is made for each new graph.
    """

    def __init__(
        self,
        recorder: CudaRecorder | None,
        state: Callable[[], object] = lambda: None,
        *,
        small: bool = False,
    ) -> None:
        self.recorder, self.state, self.small = recorder, state, small
        self.refusal: str | None = None  # why replaying was given up
        self._state, self._changes = state(), 0
        self._warm: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[Callable[[], None], list[Any], Tensor | None]] = {}

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that returns one tensor, or nothing."""
        if self.recorder and (state := self.state()) != self._state:
            self._state, self._changes = state, self._changes + 1
            self.reset()
            if self._changes > MOST_CHANGES:
                self.refuse("its Python values, or its tensors' addresses, change as it trains")
        if not self.recorder:
            return function(*arguments)
        key = function.__qualname__, *(x.shape if isinstance(x, Tensor) else x for x in arguments)
        if key not in self._warm:  # this call compiles, and fills the caches that outlive a graph
            if not self.small:  # plain work cannot use the graphs' memory, and may need as much
                self._free()
            result = self.recorder.warm_up(lambda: function(*_copies(arguments)))
            self._warm.add(key)
            return result
        if key in self._graphs:
            for place, argument in zip(self._graphs[key][1], arguments, strict=True):
                if isinstance(argument, Tensor):
                    place.copy_(argument)
        elif reason := self._capture(self.recorder, key, function, _copies(arguments)):
            self.refuse(reason)
            return function(*arguments)
        replay, _, result = self._graphs[key]
        replay()
        return None if result is None else result.clone()  # the next replay may overwrite it

    def _capture(
        self, recorder: CudaRecorder, key: Hashable, function: Callable[..., Any], places: list[Any]
    ) -> str | None:
        """Capture a graph, or say why the function cannot have one."""
        if not self.small:
            gc.collect()
        generators = _host_generators()
        try:
            replay, result = recorder.capture(lambda: function(*places))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return f"capture failed with: {str(error).splitlines()[0]}"
        if _host_generators() != generators:
            return "it draws random numbers on the host"
        self._graphs[key] = replay, places, result
        return None

    def refuse(self, reason: str) -> None:
        """Run everything plainly from now on."""
        self.reset()
        self.recorder, self.refusal = None, reason

    def reset(self) -> None:
        """Start afresh, because the functions now use other tensors."""
        self._warm.clear()
        self._free()

    def _free(self) -> None:
        self._graphs.clear()
        if self.recorder:
            self.recorder.start_over()


def _copies(arguments: tuple[Any, ...]) -> list[Any]:
    """Copy the tensors, all in one layout, so that nothing is compiled during a capture."""
    layout = torch.contiguous_format
    return [x.clone(memory_format=layout) if isinstance(x, Tensor) else x for x in arguments]


def _host_generators() -> object:
    return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()
