"""Rank runs and groups of runs, and tell a real difference between groups from noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from lmkiln.evaluation.config import HELD_OUT_METRICS
from lmkiln.experiments import intervals
from lmkiln.experiments.differences import Group, groups_of, seeds_of
from lmkiln.experiments.provenance import DATA
from lmkiln.experiments.records import STAGES, Run
from lmkiln.workspace import paths

# A run is ranked by the first of these that it has.
SCORES = {
    "grpo_reward": "highest held-out reward",
    "dpo_accuracy": "highest accuracy on held-out preferences",
    "chat_loss": "lowest loss on held-out replies",
    "val_bpb": "fewest bits per byte",
    "val_loss": "lowest validation loss",
}
DIGITS = 4  # as scores are shown; runs that agree in them tie
ALPHA = 0.05  # the chance that noise alone gives a ranking any significant difference
ENOUGH_SEEDS = 3  # to suggest, and to pair groups whose other seeds do not match

Verdict = Literal["better", "worse", "within noise", "noise unknown"]


@dataclass(frozen=True)
class Contrast:
    """How a ranking's leader did against another group."""

    other: Group
    seed_key: str  # the seed that must vary: that of the first stage in which the two differ
    verdict: Verdict
    difference: float  # the leader's score minus the other's
    interval: tuple[float, float] | None = None
    method: Literal["paired", "welch"] | None = None
    seeds: tuple[int, int] = (1, 1)  # that were used, of the leader and of the other

    @property
    def significant(self) -> bool | None:
        return self.verdict != "within noise" if self.interval else None


@dataclass(frozen=True)
class Ranking:
    """Groups that were scored by one metric on the same held-out data, the best mean first."""

    metric: str
    groups: list[Group]
    leader: Group  # the best of those that have several seeds, if any has
    contrasts: list[Contrast]
    pairs: int  # over which ALPHA is shared


def metric_of(run: Run) -> str:
    return next((key for key in SCORES if key in run.metrics), "")


def higher_is_better(metric: str) -> bool:
    return SCORES.get(metric, "").startswith("highest")


def badness(metric: str, score: float) -> float:
    return round(score, DIGITS) * (-1 if higher_is_better(metric) else 1)


def rankings(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Order the runs from the best, by the score of their last stage. Of equals, the newest leads.

    A tuned model and one that is not have no score in common, so each score has its own ranking.
    """
    ranked: dict[str, list[Run]] = {}
    for run in reversed(runs):
        ranked.setdefault(metric_of(run), []).append(run)
    return {key: sorted(own, key=partial(_badness_of, key)) for key, own in ranked.items()}


def _badness_of(metric: str, run: Run) -> float:
    return badness(metric, float(run.metrics.get(metric, math.inf)))


def rank_groups(runs: Sequence[Run]) -> list[Ranking]:
    """Return one ranking for each metric and each set of held-out data."""
    return [_ranking(groups_of(own, metric_of(own[0]))) for own in _comparable(runs)]


def with_siblings(named: Sequence[Run], runs: Sequence[Run]) -> list[Run]:
    """Add to the named runs those of `runs` that differ from one of them only by seed."""
    names = {run.name for run in named}
    groups = [x for own in _comparable(runs) for x in groups_of(own, metric_of(own[0]))]
    chosen = (x for x in groups if any(run.name in names for run in x.runs))
    return [*named, *(run for group in chosen for run in group.runs if run.name not in names)]


def _comparable(runs: Sequence[Run]) -> list[list[Run]]:
    alike: dict[tuple[Any, ...], list[Run]] = {}
    for metric in SCORES:
        for run in (run for run in runs if metric_of(run) == metric):
            alike.setdefault((metric, *_yardstick(run)), []).append(run)
    parts = []
    for own in alike.values():  # data of one size may still differ, as far as the records tell
        hashes = dict.fromkeys(map(_held_out, own))
        if len(hashes.keys() - {None}) > 1:
            parts += [[run for run in own if _held_out(run) == x] for x in hashes]
        else:
            parts.append(own)
    return parts


def _yardstick(run: Run) -> tuple[Any, ...]:
    """Return what else must be the same for two scores of a metric to be compared."""
    if (metric := metric_of(run)) == "val_bpb":  # which does not depend on the tokenizer
        return (run.metrics.get("val_bytes"),)
    if metric == "val_loss":
        return (run.outputs.get(str(paths.VAL_SHARDS)),)
    if metric == "grpo_reward":  # the count of replies is no part of it: grpo.group changes that
        reward = run.params.get("grpo.reward", "")
        return reward, run.code.get(reward.partition(":")[0])
    return (_counted(run),)


def _held_out(run: Run) -> str | None:
    if (stage := metric_of(run).partition("_")[0]) in HELD_OUT_METRICS:
        return run.held_out.get(stage) or run.outputs.get(str(DATA[stage][0]))
    return run.held_out.get("train")


def _counted(run: Run) -> int | None:
    """Return the number of held-out items that a tuned run was scored on."""
    stage = metric_of(run).partition("_")[0]
    return run.metrics.get(f"{stage}_{HELD_OUT_METRICS[stage]['count']}")


def _ranking(groups: list[Group]) -> Ranking:
    metric = groups[0].metric
    groups = sorted(groups, key=lambda group: group.mean, reverse=higher_is_better(metric))
    seeded = [group for group in groups if group.seeds > 1]
    leader = (seeded or groups)[0]
    # The leader is chosen after the scores are seen, so any pair could have been among those shown.
    pairs = max(1, math.comb(len(seeded), 2))
    contrasts = [_contrast(leader, x, ALPHA / pairs) for x in groups if x is not leader]
    return Ranking(metric, groups, leader, contrasts, pairs)


def _contrast(leader: Group, other: Group, alpha: float) -> Contrast:
    keys = _seed_keys(leader, other)
    seed_key, a, b = (keys or ["train.seed"])[-1], leader.scores(keys), other.scores(keys)
    if min(len(a), len(b)) < 2:
        gap = leader.mean - other.mean
        return Contrast(other, seed_key, "noise unknown", gap, seeds=(len(a), len(b)))
    shared, step = [seed for seed in a if seed in b], _step(leader)
    if is_paired := a.keys() == b.keys() or len(shared) >= ENOUGH_SEEDS:
        a, b = ({seed: own[seed] for seed in shared} for own in (a, b))
    estimator = intervals.paired if is_paired else intervals.welch
    estimate = estimator([*a.values()], [*b.values()], step)
    low, high = estimate.interval(alpha)
    verdict: Verdict = "better" if (low > 0) == higher_is_better(leader.metric) else "worse"
    return Contrast(
        other,
        seed_key,
        "within noise" if low <= 0 <= high else verdict,
        estimate.mean,
        (low, high),
        "paired" if is_paired else "welch",
        (len(a), len(b)),
    )


def _seed_keys(a: Group, b: Group) -> list[str]:
    """List the seeds that make a new sample: those up to the first stage in which the two differ.

    Three chat seeds on one pretrained model say nothing of the noise of pretraining.
    """
    order = list(STAGES)
    sections = (key.partition(".")[0] for key, x in a.values.items() if x != b.values[key])
    first = min((order.index(x) if x in order else 0 for x in sections), default=0)
    common = [key for key in seeds_of(a.runs[0]) if key in seeds_of(b.runs[0])]
    return [key for key in common if order.index(key.partition(".")[0]) <= first] or common[:1]


def _step(group: Group) -> float:
    """Return the least by which a score moves. An accuracy or a reward moves by whole items."""
    items = _counted(group.runs[0]) if higher_is_better(group.metric) else None
    return 1 / items if items else 10.0**-DIGITS
