"""The commands that run the pipeline, or look at it: `run`, `extend`, `rerun` and `status`."""

import json
import os
import shlex
import textwrap
from pathlib import Path
from typing import Any

from lmkiln.api.workspace import Workspace
from lmkiln.checkpoint.folder import step_of
from lmkiln.config import parse_count
from lmkiln.console import duration, printable, say, table, warn
from lmkiln.data.tokenizer import INFO_FILE
from lmkiln.distributed.nodes import nodes_from_environment
from lmkiln.errors import LmkilnError
from lmkiln.evaluation.config import JUDGED
from lmkiln.experiments import journal
from lmkiln.experiments.experiment import Experiment
from lmkiln.experiments.records import read_runs
from lmkiln.hardware.probe import forget_probe
from lmkiln.model.shape import tuned_folders
from lmkiln.recipe.params_file import load_params, set_params
from lmkiln.report.summary import before_and_after, headline, replies_of
from lmkiln.runner.display import choose_display
from lmkiln.runner.other_nodes import assist
from lmkiln.runner.sharing import fetch_recipes
from lmkiln.runner.status import stale_reasons
from lmkiln.runner.workspaces import find_workspace, ready_workspace
from lmkiln.storage import runs
from lmkiln.storage.mirror import stored_checkpoints
from lmkiln.storage.remote import Remote, Unreachable
from lmkiln.storage.runs import LATEST, ProgressRecord, progress_records
from lmkiln.training.verdict import combined_verdict, stage_verdicts
from lmkiln.workspace import paths
from lmkiln.workspace.dvc import has_remote
from lmkiln.workspace.graph import maker_of, named_stages
from lmkiln.workspace.locks import exclusive, running_stages

_QUOTING = textwrap.TextWrapper(96, "    ", "    ", max_lines=3, placeholder=" ...")


def run(stage: str | None, adopt: bool, note: str | None, verbose: bool) -> None:
    workspace = Workspace(find_workspace())
    name = workspace.run(stage, note=note, adopt=adopt, verbose=verbose)
    leads = not nodes_from_environment().index
    if leads and stage is None and (workspace.path / paths.SAMPLES).exists():
        _summarise(workspace, name)


def extend(tokens: str, start: str | None, note: str | None, verbose: bool) -> None:
    from lmkiln.experiments.extension import extend_run, extension_values  # imports torch

    root = ready_workspace()
    try:
        total = parse_count(tokens)
    except ValueError as error:
        raise LmkilnError(f"TOKENS is {tokens!r}, and {error}.") from None
    if start:
        (earlier,) = journal.named_runs(root, [start])
        name = extend_run(root, earlier, total, note, verbose=verbose)
        for longer in (run for run in read_runs(root) if run.name == name):
            say(f"\n{name}: {_figures(longer.metrics)}")
            say(f"Verdict: {combined_verdict(longer.verdicts)}")
            say(f"\nNext: lmkiln runs --get {name}")
        return
    train = load_params(root).train
    if not (train.lineage and train.tokens == total):  # or else this resumes an extension
        with exclusive(root):
            set_params(root, extension_values(root, total))
        say(f"params.yaml now has train.tokens={total}, and the finished run in train.lineage.")
    run(None, adopt=False, note=note, verbose=verbose)


def rerun(stage: str, verbose: bool) -> None:
    root = ready_workspace(stage)
    with exclusive(root):
        experiment = Experiment(root, stage, display=choose_display(root, verbose=verbose))
        if stage == maker_of(experiment.graph, paths.PROBE):  # or else it keeps its measurements
            forget_probe()
        if nodes_from_environment().index:
            assist(root, stage, again=True)
        else:
            for name in named_stages(experiment.graph, stage):
                experiment.rerun(name)
            experiment.finish(note=None)


def _summarise(workspace: Workspace, name: str | None) -> None:
    root, metrics = workspace.path, workspace.metrics()
    model, tuned = paths.last_model(root), tuned_folders(root / paths.CHAT)
    say(f"\n{f'{name}: ' * bool(name)}{_figures(metrics)}")
    trained = {"train": paths.TRAIN, **tuned}
    stages = {k: json.loads((root / x / "metrics.json").read_bytes()) for k, x in trained.items()}
    judged = metrics.get(JUDGED, {})
    for stage, verdict in stage_verdicts(stages, judged, None).items():
        title = {"train": "Verdict", "chat": "Chat"}.get(stage, stage.upper())
        say(f"{title}: {verdict if stage in judged else stages[stage]['verdict']}")
    if rows := before_and_after(metrics):
        say()
        table(rows)
    say()

    samples = [
        x for x in json.loads((root / paths.SAMPLES).read_bytes()) if ("model" in x) == bool(tuned)
    ]
    first = samples[0] if samples else {"prompt": "", "text": ""}
    prompt, labelled = first["prompt"], (f"{label}: {text}" for label, text in replies_of(first))
    for quoted in filter(None, (f"> {prompt}", *labelled) if tuned else [prompt + first["text"]]):
        say(_QUOTING.fill(" ".join(printable(quoted).split())))
    say()

    files = {"model": model, "report": paths.REPORT, "exports": paths.EXPORT, "log": paths.RUN_LOG}
    shown = {what: os.path.relpath(root / path) for what, path in files.items()}
    table([(what, path) for what, path in shown.items() if Path(path).exists()])
    opening = printable(" ".join(prompt.split()[:3]).lstrip("-"))
    chats = (
        tuned and "chat_template" in json.loads((root / model / INFO_FILE).read_bytes())["special"]
    )
    words = ["chat", shown["model"]] if chats else ["generate", shown["model"], opening]
    say(f"\nNext: lmkiln {shlex.join(words)}")


def _figures(metrics: dict[str, Any]) -> str:
    said = f"Validation loss {metrics['val_loss']:.4f}, {metrics['val_bpb']:.4f} bits per byte"
    said += "".join(f", {k} {x}" for k, x in headline(metrics).items() if not k.startswith("val_"))
    speed = metrics["tokens_per_second"]
    return f"{said}." + f" Trained at {speed:,} tokens/s." * bool(speed)


def status() -> None:
    root = ready_workspace()
    _show_stages(root)
    done = runs.finished_runs(root)
    here = {run.folder.name: run for run in runs.unfinished_runs(root) if run.folder not in done}
    stored: dict[str, list[str]] = {}
    posted: dict[str, ProgressRecord] = {}
    if has_remote(root):
        try:
            stored, posted = stored_checkpoints(remote := Remote(root)), progress_records(remote)
        except Unreachable as error:
            warn(f"Cannot list the runs in shared storage ({error}).")

    live = {name for name, run in here.items() if run.is_live}
    for name in sorted(live):
        say(f"\nTraining here: {here[name].progress or 'starting'}.")
        say(f"{name}: {here[name].description}. To try it: lmkiln generate {LATEST} PROMPT")
    for name, record in posted.items():
        if record.is_live and name not in live:
            live.add(name)
            as_of = f"as of {duration(record.age)} ago"
            say(printable(f"\nTraining on {record.machine}: {record.progress}, {as_of}."))
            say(printable(f"{name}: {record.description}."))

    rows = [(name, f"step {run.step:,}", run.description) for name, run in here.items()]
    rows += [(name, f"step {step_of(x[0]):,}", "in shared storage") for name, x in stored.items()]
    if rows := [row for row in rows if row[0] not in live]:
        say("\nUnfinished runs. Each resumes with its recipe; `lmkiln clean RUN` removes one.")
        table(sorted(rows))


def _show_stages(root: Path) -> None:
    from lmkiln.hardware.discovery import discover  # imports torch, so only once params are valid

    params = load_params(root)
    if has_remote(root):
        try:
            fetch_recipes(params, root, Remote(root))
        except Unreachable as error:
            warn(f"Cannot look for results in shared storage ({error}).")
    states = {
        name: f"stale: {'; '.join(why)}" if why else "up to date"
        for name, why in stale_reasons(params, root, discover().fingerprint).items()
    }
    table(list((states | dict.fromkeys(running_stages(root), "running")).items()))
