"""How a run went, in plain words, and the one setting to change."""

import re
import shlex
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lmkiln.console import count
from lmkiln.training.config import TrainSettings
from lmkiln.training.history import LogRow, best_step

MARGIN = 0.03  # nats; a smaller difference may be the subset's noise
RISE = 0.2  # nats of training loss, which is noisier still
FAR = 10  # a rate this many times above or below its automatic value is blamed first
BLOWN_UP = 1  # the root mean square of a matrix
IMPROVING, IMPROVED, UNTRAINED = "still improving", "improved", "not trained on text"


def is_sound(verdict: str) -> bool:
    """Return whether a verdict reports no problem."""
    return verdict.startswith((IMPROVING, IMPROVED, UNTRAINED))


def verdict_for_run(verdict: str, run: str | None) -> str:
    """Add a run's name to a verdict's `lmkiln extend` command. Without a name, drop the command."""
    return re.sub(
        r": `(lmkiln extend [^ `]+)` goes on from here",
        lambda found: f": `{found[1]} --from {shlex.quote(run)}` goes on from here" if run else "",
        verdict,
    )


def stage_verdicts(
    stages: Mapping[str, Mapping[str, Any]], judged: Mapping[str, str], run: str | None
) -> dict[str, str]:
    """Return the verdict in each stage's metrics, unless evaluation has `judged` it since."""
    verdicts = {}
    for stage, own in ((k, x["verdict"]) for k, x in stages.items() if "verdict" in x):
        later = judged.get(stage, own)
        said = later if is_sound(own) or own in later else f"{own} It also {later}"
        verdicts[stage] = verdict_for_run(said, run)
    return verdicts


def combined_verdict(verdicts: Mapping[str, str]) -> str:
    """Return the last stage's verdict, and then that of any earlier stage that went wrong."""
    *earlier, (_, last) = verdicts.items()
    return " ".join(
        [last, *(f"Before that, {k} was judged: {x}" for k, x in earlier if not is_sound(x))]
    )


@dataclass(frozen=True)
class FinishedRun:
    log: Sequence[LogRow]
    curve: Mapping[int, float]  # the validation subset's loss, by step
    kept_step: int
    val_loss: float  # of the weights that are kept
    scores: Mapping[str, float] = field(default_factory=dict, kw_only=True)  # likewise

    @property
    def kept(self) -> str:
        """A sentence on the weights that are kept, unless they are the last."""
        return f" The weights of step {self.kept_step:,} are kept." * (
            self.kept_step < len(self.log)
        )


@dataclass(frozen=True)
class Outcome(FinishedRun):
    """What the verdict on pretraining is drawn from."""

    unigram_loss: float
    weight_size: float  # the largest root mean square of any matrix
    settings: TrainSettings  # fitted to the data
    usual: TrainSettings  # with every rate at `auto`
    epoch: int  # the tokens in one pass over the data
    max_epochs: float | None = None  # if the run has reached that limit


def verdict(run: Outcome) -> str:
    last, best, kept = len(run.log), best_step(run.curve), run.kept
    has_risen = run.curve[last] > run.curve[best] + MARGIN
    trains_worse = _training_loss(run, last) > _training_loss(run, best) + RISE
    too_high, too_low = _suspect_rate(run, FAR), _suspect_rate(run, 1 / FAR)
    if has_risen and (trains_worse or too_high):
        advice = too_high or f"Set train.lr={run.settings.lr / 3:.2g}."
        return f"diverged from step {best:,}: {_rise(run, best)}.{kept} {advice}"
    if too_high and run.weight_size > BLOWN_UP:  # norms can hide that from the loss
        return (
            f"diverged: its weights have grown to a typical size of {run.weight_size:.2g}, where "
            f"sound ones stay well below {BLOWN_UP}.{kept} {too_high}"
        )
    if has_risen:
        return f"overfitted from step {best:,}: {_rise(run, best)}.{kept} {_shorter(run, best)}"
    if run.val_loss > run.unigram_loss - MARGIN:
        return (
            f"no better than token frequencies: the validation loss is {run.val_loss:.2f}, and "
            f"they give {run.unigram_loss:.2f}.{kept} {too_high or too_low or _longer(run, 10)}"
        )
    if run.kept_step < run.settings.steps or run.curve[last] >= _midway(run):
        ended = f", so train.patience ended it at step {last:,}" * (last < run.settings.steps)
        advice = too_high or too_low or _shorter(run, best)
        return f"stopped improving at step {best:,}{ended}.{kept} {advice}"
    return f"{IMPROVING} at its end. {too_high or too_low or _longer(run, 2)}"


def _training_loss(run: Outcome, step: int) -> float:
    """Return the mean loss of the twentieth of the run that leads up to a step."""
    rows = run.log[max(0, step - 1 - len(run.log) // 20) : max(1, step)]
    losses = [row["loss"] for row in rows if row["loss"] is not None]
    return statistics.fmean(losses) if losses else float("inf")


def _midway(run: Outcome) -> float:
    """Return the lowest validation loss in the first half of the run, less 0.001 for noise."""
    losses = list(run.curve.values())
    return min(losses[: max(1, len(losses) // 2)]) - 1e-3 if losses[1:] else float("inf")


def _rise(run: Outcome, best: int) -> str:
    return f"the validation loss rose from {run.curve[best]:.2f} to {run.curve[len(run.log)]:.2f}"


def _suspect_rate(run: Outcome, factor: float) -> str | None:
    """Advise on the rate that is furthest beyond `factor` times its usual value, if any is."""
    ratios = {k: getattr(run.settings, k) / getattr(run.usual, k) for k in ("lr", "adam_lr")}
    key = (max if factor > 1 else min)(ratios, key=ratios.__getitem__)
    if ratios[key] < factor if factor > 1 else ratios[key] > factor:
        return None
    return (
        f"Set train.{key}=auto, which is {getattr(run.usual, key):g}: "
        f"{getattr(run.settings, key):g} is far {'above' if factor > 1 else 'below'} that."
    )


def _shorter(run: Outcome, best: int) -> str:
    tokens = best * run.settings.batch_tokens
    if best == min(run.curve):  # no step helped
        return f"Set train.lr={run.settings.lr / 3:.2g}."
    if run.settings.tokens > run.epoch:
        return f"Set train.max_epochs={max(1, tokens / run.epoch):.2g}."
    return f"Set train.tokens={count(tokens)}."


def _longer(run: Outcome, factor: int) -> str:
    """Advise a longer run, for about `factor` times the tokens."""
    if run.max_epochs:
        return (
            f"More text would help most; without it, set train.max_epochs={2 * run.max_epochs:g}."
        )
    tokens = count(factor * run.settings.tokens)
    if factor == 2:
        return f"Raise train.tokens: `lmkiln extend {tokens}` goes on from here."
    return f"Set train.tokens={tokens}."
