"""The link between ranks: its bandwidth and latency, as an all-reduce finds them."""

from lmkiln.config import Config
from lmkiln.console import size


class Link(Config):
    bytes_per_second: float  # that each rank sends, while all do
    latency_seconds: float  # of one message

    def seconds(self, n_bytes: float, messages: float) -> float:
        return n_bytes / self.bytes_per_second + messages * self.latency_seconds

    def __str__(self) -> str:
        speed, latency = size(self.bytes_per_second), self.latency_seconds * 1e6
        return f"{speed}/s and a latency of {latency:,.0f} microseconds"


def ring_share(ranks: int) -> float:
    """Return the share of a tensor that each rank sends in an all-gather or a reduce-scatter.

    An all-reduce is one of each.
    """
    return 1 - 1 / ranks
