"""The journal: enter a finished run, list the runs, and bring one's model back."""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from lmkiln.checkpoint.progress import LOG
from lmkiln.console import say, warn
from lmkiln.errors import LmkilnError, suggest
from lmkiln.evaluation.config import HEADLINES, HELD_OUT_METRICS, JUDGED
from lmkiln.experiments import dvc_experiments, records
from lmkiln.experiments.provenance import with_provenance
from lmkiln.experiments.records import STAGES, Curve, Run
from lmkiln.files import replacing
from lmkiln.model.bases import WITHIN, reference_in
from lmkiln.recipe.params import validate
from lmkiln.recipe.params_file import recipe_values
from lmkiln.storage import objects
from lmkiln.storage.objects import Store
from lmkiln.storage.remote import Unreachable
from lmkiln.training.verdict import stage_verdicts
from lmkiln.workspace import lockfile, paths
from lmkiln.workspace.template import project_of
from lmkiln.workspace.yaml_files import parse_yaml

CURVE_POINTS = 100
# They are about the machine, or are copies for git.
UNRECORDED = (paths.RECIPES, paths.PROBE, paths.PLAN, paths.WORKLOAD, paths.SUMMARY)

Lock = dict[str, lockfile.Entry]
# The output that each later section of params.yaml decides. A run may stop short of any.
LATER = {"eval": paths.EVAL_METRICS, "sample": paths.SAMPLES, "export": paths.EXPORT}


def outputs_of(lock: Lock) -> dict[str, str]:
    left_out = {*UNRECORDED, *paths.TUNED.values()} - {*lockfile.tuned_outputs(*lock.values())}
    left_out |= {paths.PREFERENCES} if paths.DPO in left_out else set()
    left_out |= {paths.PROMPTS} if paths.GRPO in left_out else set()
    made = sorted(lockfile.output_hashes(lock).items())
    return {path: md5 for path, md5 in made if not any(map(Path(path).is_relative_to, left_out))}


def make_record(store: Store, name: str, params_text: bytes, lock: Lock, finished: str) -> Run:
    """Make a run's record. Raises if its metrics are in neither DVC's cache nor shared storage."""
    outputs = outputs_of(lock)

    def figures(path: Path) -> dict[str, Any]:
        if (content := store.read(outputs, path)) is None:
            raise LmkilnError(f"its {path} is in neither DVC's cache nor shared storage")
        return {key: value for key, value in json.loads(content).items() if key != "version"}

    stages = {"train": figures(paths.TRAIN_METRICS)}
    metrics = dict(stages["train"])
    if str(paths.EVAL_METRICS) in outputs:
        metrics |= figures(paths.EVAL_METRICS)
    for stage in (stage for stage, folder in paths.TUNED.items() if str(folder) in outputs):
        own = stages[stage] = figures(STAGES[stage] / "metrics.json")
        keys, name_of = HELD_OUT_METRICS[stage], HEADLINES[stage]
        metrics[f"{stage}_{name_of}"] = own[keys[name_of]]
        metrics[f"{stage}_{keys['count']}"] = own[keys["count"]]
    verdicts = stage_verdicts(stages, metrics.pop(JUDGED, {}), name)
    metrics |= {"verdict": [*verdicts.values()][-1]} if verdicts else {}

    params = validate(parse_yaml(params_text, str(paths.PARAMS)) or {}, name)
    curves, samples = {}, []
    with suppress(Unreachable):  # the next run adds them
        for stage, own in stages.items():
            lines = (store.read(outputs, STAGES[stage] / LOG) or b"").splitlines()
            if log := [json.loads(line) for line in lines]:
                batch = own["tokens"] // len(log) if "tokens" in own else params.train.batch_tokens
                curves[stage] = _curves(log, batch)
        samples = json.loads(store.read(outputs, paths.SAMPLES) or "[]")
    run = Run(
        name=name,
        project=project_of(store.root),
        finished=finished,
        note="",
        params=json.loads(json.dumps(recipe_values(params))),
        params_text=params_text.decode("utf-8-sig"),
        metrics=metrics,
        verdicts=verdicts,
        curves=curves,
        samples=samples,
        outputs=outputs,
    )
    with suppress(Unreachable):
        run = with_provenance(store, run, lock)
    return run


def _curves(log: list[dict[str, Any]], batch_tokens: int) -> dict[str, Curve]:
    from lmkiln.report.curves import averaged, validated  # a cached run need not wait for it

    by_step = {"loss": averaged(log, "loss", CURVE_POINTS), "val_loss": validated(log)}
    if "reward" in log[0]:
        by_step["val_reward"] = {step: -loss for step, loss in validated(log).items()}
    return {
        key: [(step * batch_tokens, round(loss, 5)) for step, loss in curve.items()]
        for key, curve in by_step.items()
    }


def record(store: Store, params_text: bytes, stages: Sequence[str], note: str | None) -> str | None:
    """Enter those stages' result, once, and return its name. A failure never fails the run."""
    lock = {name: x for name, x in lockfile.read_lock(store.root).items() if name in stages}
    if not (name := lockfile.run_name(store.root, lock)):
        return None
    try:
        with suppress(Unreachable):  # publishing reports it
            if remote := store.remote:
                records.fetch(store.root, remote, project_of(store.root))
        _adopt_experiments(store)
        name = _enter(store, name, params_text, lock, note or "")
    except (LmkilnError, OSError) as error:
        warn(f"This run is not in `lmkiln runs`: {error}.")
        return None
    try:
        _publish(store, uploads=True)
    except Unreachable as error:
        warn(f"The record of {name} is not yet in shared storage ({error}). `lmkiln run` sends it.")
    return name


def _own_runs(root: Path) -> list[Run]:
    project = project_of(root)
    return [run for run in records.read_runs(root) if run.project == project]


def _enter(store: Store, name: str, params_text: bytes, lock: Lock, note: str) -> str:
    runs = _own_runs(store.root)
    known = next((run for run in runs if name in (run.name, *run.aliases)), None)
    is_whole = known and known.curves and outputs_of(lock).items() <= known.outputs.items()
    if known and is_whole and note in ("", known.note):
        return known.name
    now = datetime.now().astimezone().isoformat()
    run = replace(make_record(store, name, params_text, lock, now), note=note)
    if known := known or next((other for other in runs if _covers(other, run)), None):
        is_all = run.outputs.keys() >= known.outputs.keys()
        if (run := records.merged(known, run)) == known:
            return known.name
    else:
        is_all = True
        for part in (other for other in runs if _covers(run, other)):
            aliases = [*run.aliases, *part.aliases, part.name]
            run = replace(run, note=run.note or part.note, aliases=aliases)
    if is_all:
        commit = dvc_experiments.save_experiment(store.root, run.name, params_text, lock, run.note)
        run = replace(run, commit=commit)
    records.save(store, run)
    return run.name


def _covers(run: Run, part: Run) -> bool:
    """Return whether `part` is the same run, or the same run stopped at an earlier stage."""
    made = {path: md5 for path, md5 in part.outputs.items() if Path(path) != paths.REPORT}
    reached = tuple(f"{section}." for section, output in LATER.items() if str(output) in made)
    return (
        run.model == part.model
        and made.items() <= run.outputs.items()
        and all(run.params.get(k) == x for k, x in part.params.items() if k.startswith(reached))
    )


def _adopt_experiments(store: Store) -> list[str]:
    """Give a record to each DVC experiment that has none. Returns why any could not have one."""
    runs = records.read_folder(paths.home(store.root) / paths.RECORDS)
    names, commits, problems = {run.name for run in runs}, {run.commit for run in runs}, []
    for saved in dvc_experiments.read_experiments(store.root):
        if saved.commit in commits or (saved.name in names and saved.name.startswith("run-")):
            continue
        name = f"{saved.name}-{saved.commit[:6]}" if saved.name in names else saved.name
        try:
            run = make_record(store, name, saved.params_text, saved.lock, saved.finished)
        except LmkilnError as error:
            problems.append(f"{name} is left out: {error}.")
            continue
        records.save(store, replace(run, note=saved.note, commit=saved.commit))
        names.add(name)
    return problems


def _publish(store: Store, *, uploads: bool) -> None:
    """Send the project's new records. Each follows its model, which `uploads` allows to be sent."""
    if not (remote := store.remote):
        return
    project = project_of(store.root)
    there = records.fetch(store.root, remote, project)
    for path, run in records.unpublished(store.root, project, there).items():
        if any(name.startswith(f"{project}/{path.stem.rpartition('.')[0]}.") for name in there):
            records.publish(remote, path)  # a note must not bring back what was freed
            continue
        trained = [name for output, name in run.outputs.items() if is_trained(output)]
        if uploads:
            for name in trained:
                objects.complete(remote, store.cache, [name])
        if uploads or not objects.missing(remote, store.cache, [run.model[0]]):
            records.publish(remote, path)


def is_trained(output: str) -> bool:
    """Return whether an output is a model, or is made from one."""
    folders = (paths.MODEL, *STAGES.values(), paths.REPORT, *LATER.values())
    return any(map(Path(output).is_relative_to, folders))


def list_runs(root: Path) -> list[Run]:
    """List the runs of the workspace and of its remote, the oldest first."""
    store = Store(root)
    try:
        if remote := store.remote:
            records.fetch(root, remote)
    except Unreachable as error:
        warn(f"Cannot list the runs in shared storage ({error}).")
        store.remote = None
    for problem in _adopt_experiments(store):
        warn(problem)
    with suppress(Unreachable):  # it may be read-only
        _publish(store, uploads=False)
    runs, project = records.read_runs(root), project_of(root)
    # Two projects that have made the very same run have a record each.
    chosen = {run.name: run for run in sorted(runs, key=lambda run: run.project == project)}
    return [run for run in runs if chosen[run.name] is run]


def named_runs(root: Path, names: Sequence[str]) -> list[Run]:
    return choose_runs(list_runs(root), names)


def choose_runs(runs: Sequence[Run], names: Sequence[str]) -> list[Run]:
    known = {alias: run for run in runs for alias in run.aliases} | {x.name: x for x in runs}
    for name in names:
        if name not in known:
            raise LmkilnError(f"There is no run {name}.{suggest(name, known)} See `lmkiln runs`.")
    return list({known[name].name: known[name] for name in names}.values())


def fetch_model(root: Path, name: str, out: Path) -> None:
    """Copy a run's last model from DVC's cache or shared storage, and say which it is."""
    (run,) = named_runs(root, [name])
    if out.exists():
        raise LmkilnError(f"{out} exists. Name a new folder with --out.")
    with replacing(out.absolute()) as new:
        _copy_model(Store(root), run, run.model_path, new)
    say(f"The {''.join(f'{stage} ' for stage in run.tuned[-1:])}model of {name} is in {out}.")
    asked = [x for x in paths.TUNED if run.params.get(f"{x}.source", "none") != "none"]
    if left := [stage for stage in asked if stage not in run.tuned]:
        warn(f"That run stopped before the {left[0]} stage, so its model is not tuned by that.")


def _copy_model(store: Store, run: Run, model: Path, out: Path) -> None:
    """Copy one of a run's models, with its base within it if it has only adapters."""
    output, within = run.place_of(model)
    if not store.copy(output, out, within):
        raise LmkilnError(
            f"The model of {run.name} is in neither DVC's cache nor shared storage. `lmkiln clean "
            "--keep` and `dvc gc` remove models. `lmkiln runs --json` still has its recipe."
        )
    shutil.rmtree(out / paths.TEACHER, ignore_errors=True)
    if reference := reference_in(out):
        _copy_model(store, run, Path(os.path.normpath(model / reference["folder"])), out / WITHIN)
