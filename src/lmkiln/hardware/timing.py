"""Timing work on a device, and the link between ranks."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.links import Link, ring_share
from lmkiln.hardware.process import synchronize

LONG_ENOUGH = 0.02  # seconds of one all-reduce, beside which latency hardly counts


def seconds_each(work: Callable[[], object], rank: Rank, *, budget: float) -> float:
    """Time warm work: the median of repeats for about `budget` seconds.

    All ranks repeat it equally often, so it may communicate.
    """
    times, spent = list[float](), 0.0
    while len(times) < 2 or rank.sum(spent) < budget * rank.world_size:
        synchronize(rank.device)
        start = time.perf_counter()
        work()
        synchronize(rank.device)
        times.append(time.perf_counter() - start)
        spent += times[-1]
    return statistics.median_low(times)


def measure_link(rank: Rank) -> Link:
    """Time all-reduces of one number, and then of more until they take a while. All must call."""

    def seconds(numbers: int) -> float:
        values = torch.zeros(numbers, device=rank.device)
        dist.all_reduce(values)
        mine = seconds_each(lambda: dist.all_reduce(values), rank, budget=0.02)
        return rank.sum(mine) / rank.world_size

    empty, numbers = min(seconds(1) for _ in range(3)), 2**16  # a busy moment only adds
    while (full := seconds(numbers)) < LONG_ENOUGH and numbers < 2**24:
        numbers *= 4
    sent = 2 * ring_share(rank.world_size) * 4 * numbers
    return Link(
        bytes_per_second=float(f"{sent / max(full - empty, full / 2):.3g}"),
        latency_seconds=float(f"{empty / (2 * (rank.world_size - 1)):.3g}"),  # a ring's hops
    )
