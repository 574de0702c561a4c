"""A run's log, and the rules for skipping a step or giving up."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NotRequired, TypedDict

from lmkiln.config import Off
from lmkiln.errors import LmkilnError
from lmkiln.training.config import SpikeRule

RECENT_STEPS = 10
MOST_IN_A_ROW = 5
SPIKES, SPIKE_DEVIATIONS = 5, 6  # median absolute deviations, which is 4 standard ones


class Diverged(LmkilnError):
    def __init__(self, step: int, sign: str, hint: str = "") -> None:
        super().__init__(
            f"Training diverged by step {step:,}: {sign}. No checkpoint holds those weights.{hint}"
        )


class StartRow(TypedDict, total=False):
    """The validation losses before a run's first step, which that step's row holds."""

    start_loss: float  # on the subset
    loss_before: float  # in post-training: on all the held-out records


class Notes(TypedDict, total=False):
    """What an objective says of a step."""

    tokens: int  # if not the settings' batch_tokens
    reward: float
    reply_tokens: float
    varied: float  # the share of groups whose rewards differ


class Spike(TypedDict):
    """The sequence that most likely caused one."""

    sequence: int  # counted from 1
    source: str
    text: str  # the start of that sequence


class LogRow(StartRow, Notes):
    step: int  # counted from 1
    loss: float | None  # None if it was not finite
    lr: float
    grad_norm: float | None
    tokens_per_second: float
    val_loss: NotRequired[float]  # on the fixed subset; at a run's last step, on all of the text
    subset_loss: NotRequired[float]  # at that last step
    skipped: NotRequired[str]  # why the weights were not updated
    norms: NotRequired[dict[str, dict[str, float | None]]]  # gradient, weight and update, by layer
    spike: NotRequired[Spike]  # on the worst few steps of a finished run


def validation_curve(log: Sequence[LogRow], start: int = 0) -> dict[int, float]:
    """Return the loss on the validation subset by step, from the run that begins after `start`."""
    curve = {row["step"] - 1: row["start_loss"] for row in log[start:] if "start_loss" in row}
    rows = (row for row in log[start:] if "val_loss" in row)
    curve |= {row["step"]: row.get("subset_loss", row["val_loss"]) for row in rows}
    return dict(sorted(curve.items()))


def best_step(curve: Mapping[int, float]) -> int:
    return min(curve, key=curve.__getitem__)


def lost_patience(curve: Mapping[int, float], patience: int | Off) -> bool:
    """Return whether that many validations have passed since the best.

    The starting weights do not count: from trained ones, the loss rises while the rates are high.
    """
    if patience == "none" or not (later := dict(list(curve.items())[1:])):
        return False
    best = best_step(later)
    return sum(step > best for step in later) >= patience


def worst_spikes(log: Sequence[LogRow]) -> list[tuple[LogRow, float | None]]:
    """Return the steps whose loss rose most above that of the steps before, beyond its usual noise.

    Of several such steps in a row, only the first counts.
    """
    losses = [math.inf if row["loss"] is None else row["loss"] for row in log]
    rises = {
        n: losses[n] - usual
        for n in range(1, len(log))
        if (usual := statistics.median(losses[max(0, n - RECENT_STEPS) : n])) < math.inf
    }
    if not rises:
        return []
    middle = statistics.median(rises.values())
    noise = statistics.median(abs(rise - middle) for rise in rises.values())
    least = max(0, middle) + SPIKE_DEVIATIONS * noise
    high = {n for n, rise in rises.items() if rise > least}
    onsets = [n for n in sorted(high) if n - 1 not in high]
    onsets.sort(key=lambda n: -rises[n])
    return [(log[n], finite(rises[n])) for n in onsets[:SPIKES]]


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def why_skip(
    loss: float,
    norm: float,
    log: list[LogRow],
    fp16: bool = False,
    spikes: SpikeRule = "skip",
    rescore: Callable[[int], float] | None = None,
) -> str | None:
    """Return why to skip this step, if at all.

    It depends only on what every rank has and a checkpoint holds, so all ranks decide alike. The
    loss jumps on a hard batch, and also when the weights are damaged. Only damaged weights score
    badly on a batch that they have just learnt. To `recheck` that, `rescore` gives the present loss
    of an earlier step.
    """
    if not math.isfinite(loss):
        advice = " (if the forward pass is too large for fp16, set hardware.precision=fp32)"
        return "the loss is not finite" + (advice if fp16 else "")
    if not math.isfinite(norm):
        return "the gradient is not finite" + (" at any loss scale" if fp16 else "")
    recent = [row["loss"] or 0 for row in log[-RECENT_STEPS:] if "skipped" not in row]
    if spikes == "ignore" or not recent or not _leaps(usual := statistics.median(recent), loss):
        return None
    if spikes == "skip" or rescore is None:
        return f"the loss leapt from {usual:.2f} to {loss:.2f}"
    last = next(row for row in reversed(log) if "skipped" not in row)
    if _leaps(before := last["loss"] or 0, now := rescore(last["step"] - 1)):
        return (
            f"the loss on the batch of step {last['step']:,} leapt from {before:.2f} to {now:.2f}"
        )
    return None


def _leaps(before: float, after: float) -> bool:
    return not after <= 1.5 * before + 1  # true for NaN too


def require_progress(log: list[LogRow], steps: int, spikes: SpikeRule = "recheck") -> None:
    """Raise if too many steps were skipped: skipping cures a bad batch, but not bad weights."""
    skipped = sum("skipped" in row for row in log)
    in_a_row = sum("skipped" in row for row in log[-MOST_IN_A_ROW:])
    if in_a_row == MOST_IN_A_ROW or skipped > max(10, steps // 100):
        reason = log[-1]["skipped"]
        hint = " If some text is only much harder, set train.spikes=recheck."
        sign = f"{skipped} steps were skipped, the last because {reason}"
        raise Diverged(len(log), sign, hint * (spikes == "skip" and "leapt" in reason))
