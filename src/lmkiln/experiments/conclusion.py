"""A comparison of runs, as the commands, the page and the JSON all tell it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.console import printable
from lmkiln.errors import LmkilnError
from lmkiln.experiments import journal
from lmkiln.experiments.comparison import (
    ALPHA,
    DIGITS,
    SCORES,
    Contrast,
    Ranking,
    badness,
    higher_is_better,
    rank_groups,
    with_siblings,
)
from lmkiln.experiments.differences import ABSENT, Group, differences
from lmkiln.experiments.provenance import completed
from lmkiln.experiments.records import Run
from lmkiln.experiments.seed_sweep import needs_other_files, seed_sweep
from lmkiln.recipe.params_file import load_params, recipe_values
from lmkiln.training.verdict import is_sound

INTERVAL = f"{1 - ALPHA:.0%} interval"
RELATIONS = {"better": "better than", "worse": "worse than", "within noise": "within noise of"}
MOST_NAMED = 3  # groups in one sentence
LONGEST_VALUE = 40

Table = tuple[str, list[list[str]]]  # a caption, and rows of which the first is the header
Finding = tuple[str, str]  # a paragraph, and any command that it leads to


@dataclass(frozen=True)
class Comparison:
    runs: Sequence[Run]
    siblings: Sequence[Run]  # not asked for, but of the same settings as one that was
    rankings: Sequence[Ranking]
    current: Mapping[str, Any]  # the values of params.yaml, which a suggested command starts from

    @property
    def significant(self) -> bool | None:
        """Whether every difference is beyond noise. None if there is none, or one is unmeasured."""
        return _all_significant([x for ranking in self.rankings for x in ranking.contrasts])

    @property
    def tables(self) -> list[Table]:
        return [_table(x) for x in self.rankings if x.contrasts and x.leader.seeds > 1]

    @property
    def findings(self) -> list[Finding]:
        said = [(" ".join(_sentences(x)), _command(x, self.current)) for x in self.rankings]
        said.append((" ".join(self._remarks()), ""))
        return [(printable(text), printable(command)) for text, command in said if text]

    def _remarks(self) -> Iterator[str]:
        metrics = [ranking.metric for ranking in self.rankings]
        if len(set(metrics)) > 1:
            yield "Runs are ranked apart by the last stage that they reached."
        if len(set(metrics)) < len(metrics):
            yield "Runs are not compared where their held-out data or reward function differs."
            if len({run.params.get("data.seed") for run in self.runs}) > 1:
                yield "data.seed picks the validation text; to measure noise, vary train.seed."
        if self.siblings:
            names = ", ".join(run.name for run in self.siblings)
            yield f"These runs of the same settings are also counted: {names}."

    def as_json(self) -> dict[str, Any]:
        return {
            "significant": self.significant,
            "conclusion": "\n".join(" ".join(finding).strip() for finding in self.findings),
            "runs": [
                {"name": run.name, "differs": own}
                for run, own in zip(self.runs, differences(self.runs), strict=True)
            ],
            "rankings": [_ranking_json(ranking, self.current) for ranking in self.rankings],
        }

    def write_page(self, out: Path) -> None:
        from lmkiln.report.comparison import Compared, write_comparison  # slow to import

        compared = [
            Compared(x.name, x.note, differs, x.metrics, x.verdicts, x.curves, x.samples)
            for x, differs in zip(self.runs, differences(self.runs), strict=True)
        ]
        write_comparison(compared, self.findings, self.tables, out)


def compare_runs(root: Path, runs: Sequence[Run], names: Sequence[str] = ()) -> Comparison:
    """Compare the named ones of those runs, each with its other seeds; or without names, all."""
    runs = completed(root, runs)
    named = journal.choose_runs(runs, names) if names else runs
    if not named:
        raise LmkilnError("No run has finished here yet. `lmkiln run` makes one.")
    counted, current = with_siblings(named, runs), named[-1].params
    with suppress(LmkilnError):  # a fault in params.yaml is no reason to hide finished runs
        current = recipe_values(load_params(root))
    return Comparison(named, counted[len(named) :], rank_groups(counted), current)


def cell(value: object) -> str:
    """Return a setting's value as one short line."""
    return " ".join(printable(str(value)[:LONGEST_VALUE]).split())


def _label(group: Group, beside: Group | None = None) -> str:
    """Name a group by its settings, or by only those in which it differs from `beside`."""
    keys = [key for key, x in group.values.items() if not beside or x != beside.values[key]]
    keys = [key for key in keys if group.settings[key] != ABSENT] or keys
    return " ".join(f"{cell(key)}={cell(group.settings[key])}" for key in keys)


def _names(*groups: Group) -> str:
    return ", ".join(run.name for group in groups for run in group.runs)


def _figure(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}z.{DIGITS}f}"


def _interval(contrast: Contrast) -> str:
    return " to ".join(_figure(end, "+") for end in contrast.interval or [None])


def _method(contrast: Contrast) -> str:
    a, b = contrast.seeds
    texts = {"paired": f"paired over {a} seeds", "welch": f"unpaired, {a} and {b} seeds"}
    return texts.get(contrast.method or "", "-")


def _table(ranking: Ranking) -> Table:
    contrasts = {id(contrast.other): contrast for contrast in ranking.contrasts}
    rows = [["settings", "seeds", "mean", "std", "difference", INTERVAL, "method", "verdict"]]
    for group in ranking.groups:
        against = ["-", "-", "-", "leader"]
        if x := contrasts.get(id(group)):
            verdict = f"leader is {x.verdict}" if x.significant else x.verdict
            against = [_figure(x.difference, "+"), _interval(x), _method(x), verdict]
        own = [_label(group), str(group.seeds), _figure(group.mean), _figure(group.std)]
        rows.append(own + against)
    caption = f"{ranking.metric} over seeds. A difference is the leader's score minus the row's."
    if ranking.pairs > 1:
        caption += f" Intervals are widened to allow for {ranking.pairs} pairs of settings."
    return caption, rows


def _sentences(ranking: Ranking) -> Iterator[str]:
    leader, score = ranking.leader, SCORES[ranking.metric]
    spread = f"mean {_figure(leader.mean)} and std {_figure(leader.std)} over {leader.seeds} seeds"
    if not ranking.contrasts:
        if leader.seeds > 1:
            yield f"{_names(leader)} differ only by seed. Their {ranking.metric} has {spread}."
        elif leader.runs[1:]:
            yield f"{_names(leader)} have the same training settings and seeds."
        return
    if _all_significant(ranking.contrasts) is False:
        yield "No clear winner."
    best = [leader]
    if leader.seeds > 1:
        among = "" if leader is ranking.groups[0] else ", of the settings with several seeds"
        yield f"The {score} on average{among}: {_label(leader)}, with {spread}."
    else:
        least = badness(ranking.metric, leader.mean)
        best = [x for x in ranking.groups if badness(ranking.metric, x.mean) == least]
        yield f"{'A tie for the' if best[1:] else 'The'} {score}, on one seed: {_names(*best)}."
    if not all(is_sound(x) for group in best for run in group.runs for x in run.verdicts.values()):
        yield "But its verdict reports a fault."
    lengths = {run.metrics.get("val_tokens") for group in ranking.groups for run in group.runs}
    if len(lengths) > 1 and ranking.metric == "val_bpb":
        yield "The tokenizers differ, so bits per byte can be compared and losses cannot."
    for verdict, relation in RELATIONS.items():
        if own := [x for x in ranking.contrasts if x.verdict == verdict]:
            yield f"It is {relation} {_opponents(leader, own)}."
    if unknown := _first_unmeasured(ranking):
        yield from _unknown(ranking, unknown)


def _opponents(leader: Group, contrasts: Sequence[Contrast]) -> str:
    named = "; ".join(_label(x.other, leader) for x in contrasts[:MOST_NAMED])
    if len(contrasts) == 1:
        gap, interval = _figure((x := contrasts[0]).difference, "+"), _interval(x)
        return f"{named}: the difference is {gap} ({INTERVAL} {interval}, {_method(x)})"
    more = len(contrasts) - MOST_NAMED
    return named + f"; and {more} more" * (more > 0)


def _unknown(ranking: Ranking, contrast: Contrast) -> Iterator[str]:
    leader, other, (a, b) = ranking.leader, contrast.other, contrast.seeds
    place = "behind" if badness(ranking.metric, contrast.difference) > 0 else "ahead of"
    which = "each" if a == b else "the former" if a < b else "the latter"
    yield (
        f"{_label(leader, other)} is {_figure(abs(contrast.difference))} {place} "
        f"{_label(other, leader)}, but the noise is unknown: {which} has only one "
        f"{contrast.seed_key}."
    )
    if needs_other_files(leader, other):
        yield "To measure it, run this with each version of your files, then `lmkiln compare`:"
    else:
        yield "To measure it:"


def _first_unmeasured(ranking: Ranking) -> Contrast | None:
    return next((x for x in ranking.contrasts if x.significant is None), None)


def _command(ranking: Ranking, current: Mapping[str, Any]) -> str:
    x = _first_unmeasured(ranking)
    return seed_sweep(ranking.leader, x.other, x.seed_key, current) if x else ""


def _all_significant(contrasts: Sequence[Contrast]) -> bool | None:
    found = {contrast.significant for contrast in contrasts}
    return False if False in found else found == {True} or None


def _ranking_json(ranking: Ranking, current: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "metric": ranking.metric,
        "higher_is_better": higher_is_better(ranking.metric),
        "significant": _all_significant(ranking.contrasts),
        "leader": ranking.leader.settings,
        "groups": [
            {"settings": x.settings, "runs": [run.name for run in x.runs]}
            | {"seeds": x.seeds, "mean": x.mean, "std": x.std}
            for x in ranking.groups
        ],
        "comparisons": [
            {"against": x.other.settings, "difference": x.difference, "method": x.method}
            | {"interval": x.interval and list(x.interval), "seeds": list(x.seeds)}
            | {"significant": x.significant, "verdict": x.verdict}
            for x in ranking.contrasts
        ],
        "command": _command(ranking, current) or None,
    }
