"""Batches as tensors on the device: inputs and targets, each [sequences, context]."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.data.shards.format import TokenStream
from lmkiln.data.shards.packed import PackedRows
from lmkiln.kernels.loss import IGNORE

Batch = tuple[Tensor, Tensor]
HeldOut = TokenStream | PackedRows


def inputs_and_targets(tokens: Tensor) -> Batch:
    """Split a batch into inputs and targets. Packed conversations carry their own targets."""
    return (tokens[:, :-1], tokens[:, 1:]) if tokens.ndim == 2 else (tokens[:, 0], tokens[:, 1])


class Order(Protocol):
    def read(self, step: int, rows: range) -> NDArray[np.int64]: ...


def training_batches(
    order: Order, steps: range, rows: range, device: torch.device
) -> Iterator[Batch]:
    """Yield this rank's rows of each step. A thread reads the next while this one trains."""

    def read(step: int) -> Tensor:
        tokens = torch.from_numpy(order.read(step, rows))
        if device.type != "cuda":
            return tokens
        with torch.cuda.device(device):  # a new thread would open a context on GPU 0
            return tokens.pin_memory()

    with ThreadPoolExecutor(1) as reader:
        ahead = reader.submit(read, steps.start)
        for step in steps:
            tokens = ahead.result().to(device, non_blocking=device.type == "cuda")
            ahead = reader.submit(read, step + 1)
            yield inputs_and_targets(tokens)


def count_windows(stream: HeldOut, context: int) -> int:
    """Count the windows that score every token but the first. The last may be short."""
    if isinstance(stream, PackedRows):
        return stream.count
    return -(-(len(stream) - 1) // context)


def count_targets(stream: HeldOut, context: int, stride: int = 1) -> int:
    """Count the targets in every `stride`th of those windows."""
    if isinstance(stream, PackedRows):
        return int(stream.scored[::stride].sum())
    starts = range(0, len(stream) - 1, stride * context)
    return (len(starts) - 1) * context + min(context, len(stream) - 1 - starts[-1])


def validation_batches(
    stream: HeldOut, context: int, windows: range, sequences: int, device: torch.device
) -> Iterator[Batch]:
    """Yield those windows in order, `sequences` at a time. A short one is padded with IGNORE."""
    for first in range(0, len(windows), sequences):
        size = (len(chosen := windows[first : first + sequences]), context)
        if isinstance(stream, PackedRows):
            yield inputs_and_targets(torch.from_numpy(stream.read(chosen)).to(device))
            continue
        inputs, targets = np.zeros(size, np.int64), np.full(size, IGNORE, np.int64)
        for row, window in enumerate(chosen):
            ids = stream.read(window * context, context + 1)
            inputs[row, : len(ids) - 1], targets[row, : len(ids) - 1] = ids[:-1], ids[1:]
        yield torch.from_numpy(inputs).to(device), torch.from_numpy(targets).to(device)
