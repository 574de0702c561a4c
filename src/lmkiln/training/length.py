"""How long a run is: in tokens or in epochs, within a limit, and after which earlier runs."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from lmkiln.config import Config, Count, Off, Positive

Epochs = Off | Annotated[Positive, Field(le=10**6)]
LENGTH_KEYS = {"tokens", "epochs", "max_epochs"}


class EarlierRun(Config):
    """An item of `train.lineage`: a finished run, with the length that its own recipe gave."""

    tokens: Count
    epochs: Epochs = "none"
    max_epochs: Epochs = "none"
    optimizer_state: Literal["kept", "reset"] = "kept"  # by the run that goes on from it
    # If the run that goes on from it has more data: its own data.tokens, and DVC's hash of them.
    data_tokens: Count | None = None
    shards: str | None = None


def epoch_tokens(lengths: Iterable[float], context: int) -> int:
    """Return the targets in one pass over sources of those lengths."""
    return sum(max(1, int(length - 1) // context) * context for length in lengths)


def steps_of(
    tokens: int, epochs: float | Off, max_epochs: float | Off, batch_tokens: int, epoch: int
) -> int:
    """Return a run's steps, on data that has `epoch` tokens."""
    wanted = tokens if epochs == "none" else epochs * epoch
    allowed = wanted if max_epochs == "none" else min(wanted, max_epochs * epoch)
    return max(1, round(allowed) // batch_tokens)
