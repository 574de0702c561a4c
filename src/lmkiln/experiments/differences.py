"""What sets runs apart, and which of them differ only by seed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from lmkiln.experiments.provenance import DATA
from lmkiln.experiments.records import STAGES, Run
from lmkiln.files import digest
from lmkiln.workspace import paths

SEEDS = [f"{stage}.seed" for stage in STAGES]  # data.seed is a setting: it picks the held-out text
AFTER_TRAINING = ("eval", "sample", "export")  # sections that do not change a model
ABSENT = "-"


@dataclass(frozen=True)
class Group:
    """Runs that differ only by seed."""

    settings: dict[str, Any]  # those that set it apart from the other groups, as they are shown
    values: dict[str, Any]  # the same, with each `auto` replaced by its value
    runs: list[Run]
    metric: str

    def scores(self, keys: Sequence[str] = SEEDS) -> dict[tuple[Any, ...], float]:
        """Return one score for each value of those seeds. Runs that share it are averaged."""
        by_seed: dict[tuple[Any, ...], list[float]] = {}
        for run in self.runs:
            seed = tuple(value for key, value in seeds_of(run).items() if key in keys)
            by_seed.setdefault(seed, []).append(run.metrics[self.metric])
        return {seed: fmean(own) for seed, own in by_seed.items()}

    @property
    def seeds(self) -> int:
        return len(self.scores())

    @property
    def mean(self) -> float:
        return fmean(self.scores().values())

    @property
    def std(self) -> float | None:
        return stdev(self.scores().values()) if self.seeds > 1 else None


def stages_of(run: Run) -> list[str]:
    """List the stages that have trained its model."""
    return ["train"] * (run.metrics.get("tokens") != 0) + run.tuned


def seeds_of(run: Run) -> dict[str, Any]:
    return {f"{stage}.seed": run.params.get(f"{stage}.seed") for stage in stages_of(run)}


def is_setting(run: Run, key: str) -> bool:
    """Return whether a key has a say in the run's model, and is not a seed."""
    section = key.partition(".")[0]
    is_unused = section in paths.TUNED and section not in run.tuned
    return not (is_unused or key in SEEDS or section in AFTER_TRAINING)


def differences(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return each run's values for the keys in which they differ."""
    written = [_written(run) | {"project": run.project[:6]} for run in runs]
    keys = [*dict.fromkeys(_differing(written) + _unexplained(runs))]
    return [_shown(run, own, keys) for run, own in zip(runs, written, strict=True)]


def groups_of(runs: Sequence[Run], metric: str) -> list[Group]:
    written = [_deciding(run) for run in runs]
    keys = _differing(written) + _unexplained(runs)
    groups: dict[str, Group] = {}
    for run, own in zip(runs, written, strict=True):
        resolved = own | _implied(run)
        values = {key: resolved.get(key, ABSENT) for key in keys}
        group = Group(_shown(run, own, keys), values, [], metric)
        groups.setdefault(_text(values), group).runs.append(run)
    return list(groups.values())


def _written(run: Run) -> dict[str, Any]:
    code = digest(run.code)[:6] if run.code else run.metrics.get("code", ABSENT)
    return run.settings | {"code": code}


def _deciding(run: Run) -> dict[str, Any]:
    return {key: value for key, value in _written(run).items() if is_setting(run, key)}


def _implied(run: Run) -> dict[str, Any]:
    """Return what follows from the settings, until a file is edited or a release has new rules."""
    read = [paths.BASE, paths.TRAIN_SHARDS, *(DATA[stage][0] for stage in run.tuned)]
    inputs = digest([run.outputs.get(str(path)) for path in read])[:6]
    return {key: x for key, x in run.auto.items() if is_setting(run, key)} | {"inputs": inputs}


def _differing(values: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for own in values for key in own)
    return [key for key in keys if any(own.get(key) != values[0].get(key) for own in values)]


def _unexplained(runs: Sequence[Run]) -> list[str]:
    """List the implied values that differ between runs of the same settings."""
    found: dict[str, set[tuple[str, str]]] = {}
    for run in runs:
        settings = _text(_deciding(run))
        for key, value in _implied(run).items():
            found.setdefault(key, set()).add((settings, _text(value)))
    return [key for key, pairs in found.items() if len(pairs) > len(dict(pairs))]


def _shown(run: Run, written: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    automatic = {key: f"auto ({value})" for key, value in run.auto.items() if key in written}
    values = _implied(run) | {**written} | automatic
    return {key: values.get(key, ABSENT) for key in keys}


def _text(value: object) -> str:
    """Return a text that is the same for equal values, such as 1 and 1.0."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)
