"""Set runs of the journal side by side."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.data.config import WEIGHT_KEYS
from lmkiln.evaluation.config import HELD_OUT_METRICS
from lmkiln.experiments.records import Run
from lmkiln.files import digest
from lmkiln.training.verdict import is_sound

# A run is ranked by the first of these that it has.
SCORES = {
    "grpo_reward": "highest held-out reward",
    "dpo_accuracy": "highest accuracy on held-out preferences",
    "chat_loss": "lowest loss on held-out replies",
    "val_bpb": "fewest bits per byte",
    "val_loss": "lowest validation loss",
}
DIGITS = 4  # as scores are shown; runs that agree in them tie


def differences(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return each run's values for the keys in which they differ."""
    values = [
        _by_source(run.params) | {"code": run.metrics.get("code", "-"), "project": run.project[:6]}
        for run in runs
    ]
    keys = dict.fromkeys(key for own in values for key in own)
    differing = [key for key in keys if any(own.get(key) != values[0].get(key) for own in values)]
    return [{key: own.get(key, "-") for key in differing} for own in values]


def _by_source(params: dict[str, Any]) -> dict[str, Any]:
    """Give each key of a mixture's sources a name of its own, as `lmkiln set` takes it."""
    mix = params.get("data.mix", [])
    own = {f"data.mix.{x['name']}.{key}": x[key] for x in mix for key in ("source", *WEIGHT_KEYS)}
    rest = [{key: x[key] for key in x.keys() - set(WEIGHT_KEYS)} for x in mix]
    return params | {"data.mix": digest(rest)[:6] if mix else "-"} | own


def rankings(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Order the runs from the best, by the score of their last stage. Of equals, the newest leads.

    A tuned model and one that is not have no score in common, so each score has its own ranking.
    """
    groups: dict[str, list[Run]] = {}
    for run in reversed(runs):
        groups.setdefault(next((key for key in SCORES if key in run.metrics), ""), []).append(run)
    return {key: sorted(own, key=partial(_score, key)) for key, own in groups.items()}


def _score(key: str, run: Run) -> float:
    sign = -1 if SCORES.get(key, "").startswith("highest") else 1
    return sign * round(float(run.metrics.get(key, math.inf)), DIGITS)


def conclusion(runs: Sequence[Run]) -> str:
    """Name the best run, or those that tie, wherever several have the same kind of score."""
    ranked = {key: own for key, own in rankings(runs).items() if key}
    said = [_winner(key, ranked[key]) for key in SCORES if len(ranked.get(key, ())) > 1]
    if len(ranked) > 1 and not all(key.startswith("val_") for key in ranked):
        said.append("Runs are ranked apart by the last stage that they were tuned in.")
    return " ".join(said)


def _winner(key: str, ranked: list[Run]) -> str:
    best = [run for run in reversed(ranked) if _score(key, run) == _score(key, ranked[0])]
    names = ", ".join(run.name for run in best)
    said = f"A tie for the {SCORES[key]}: {names}." if best[1:] else f"The {SCORES[key]}: {names}."
    if not all(is_sound(verdict) for run in best for verdict in run.verdicts.values()):
        said += " But its verdict reports a fault."
    if (stage := key.partition("_")[0]) in HELD_OUT_METRICS:
        counted = HELD_OUT_METRICS[stage]["count"]
        caveats = {
            f"{stage}_{counted}": f" The runs were not all scored on the same {counted[4:]}."
        }
    else:
        caveats = {
            "val_bytes": " The runs were not all validated on the same text.",
            "val_tokens": " Their tokenizers differ, so their losses cannot be compared.",
        }
    differing = (x for x in caveats if len({run.metrics.get(x) for run in ranked}) > 1)
    return said + caveats.get(next(differing, ""), "")


def compare(runs: Sequence[Run], out: Path) -> None:
    from lmkiln.report.comparison import Compared, write_comparison  # slow to import

    compared = [
        Compared(run.name, run.note, differs, run.metrics, run.verdicts, run.curves, run.samples)
        for run, differs in zip(runs, differences(runs), strict=True)
    ]
    write_comparison(compared, conclusion(runs), out)
