"""A flow run's name and result in the UI, and the place where its files last."""

import json
import logging
import os
import re
import shlex
import shutil
import socket
import textwrap
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

from prefect import State
from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import LogCreate
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import FailedRun
from prefect.states import Completed, Failed
from prefect.types import DateTime

from lmkiln.console import fenced, printable, say
from lmkiln.experiments.comparison import SCORES
from lmkiln.experiments.experiment import Experiment
from lmkiln.experiments.records import read_runs
from lmkiln.files import replacing
from lmkiln.recipe.params_file import dotted
from lmkiln.scheduling.artifacts import scores_of, tolerating
from lmkiln.scheduling.text import as_prose, escaped, plain
from lmkiln.training.verdict import combined_verdict
from lmkiln.workspace import holders, paths

NAME_LENGTH = 80
RANDOM_NAME = re.compile(r"[^\W_]+(-+[^\W_]+)+")  # as the server and its forms make them
# What `conclude` adds.
FINISHED_NAME = re.compile(r"^run-[0-9a-f-]+ | (loss|accuracy|reward) -?[\d.]+$")
FAILED_NAME = re.compile(r" failed: .*")  # what `show_cause` adds


def introduce(preset: str | None, overrides: Mapping[str, Any] | None) -> None:
    """Keep the run's log tidy, and name the run by what it changes, unless someone has named it."""
    _keep_log_tidy()
    if context := FlowRunContext.get():
        name = FAILED_NAME.sub("", _name(context))  # this may be a retry
        if RANDOM_NAME.fullmatch(name):
            changes = [f"{key}={value}" for key, value in dotted(overrides or {}).items()]
            name = " ".join(filter(None, [preset, *changes]))[:NAME_LENGTH] or "params.yaml"
        _rename(context, name)
        holders.own_name.set(f"the flow run {name}")


def conclude(experiment: Experiment, name: str | None) -> State[Any]:
    """Give the run the name that it has in `lmkiln runs`, and show its result."""
    if name is None:
        return Completed()
    root, made = experiment.root, _outputs(experiment)
    run = next(run for run in read_runs(root) if run.name == name)
    scored = paths.EVAL_METRICS in made
    scores = json.loads((root / paths.EVAL_METRICS).read_bytes()) if scored else {}
    kept = _keep(root, name, [path for path in (paths.REPORT, paths.EXPORT) if path in made])
    getting = f"cd {shlex.quote(str(paths.home(root)))}\nlmkiln runs --get {name}"
    for path in kept:
        say(f"Kept {path}")
    say(f"`lmkiln runs --get {name}` gets the model.")

    verdict = f"Verdict: {combined_verdict(run.verdicts)}" if run.verdicts else ""
    parts = [f"## {name}", as_prose(verdict), scores_of(dict(scores)) if scores else ""]
    parts += [f"On {escaped(socket.gethostname())}:"]
    parts += [f"- {path.stem.capitalize()}: {escaped(path)}" for path in kept]
    parts += ["This puts the model in `models/`:", fenced(getting, "sh")]
    with tolerating("the run's result"):
        about = "The verdict, and the way to the report and the model"
        create_markdown_artifact("\n\n".join(filter(None, parts)), key="result", description=about)
    if context := FlowRunContext.get():
        key = next((x for x in SCORES if x in run.metrics and x != "val_bpb"), None)
        loss = f" {key.rpartition('_')[2]} {run.metrics[key]:.4f}" if key else ""
        _rename(context, f"{name} {FINISHED_NAME.sub('', _name(context))}{loss}")
    return Completed(message=plain(verdict) or None)


def fail(message: str | None) -> State[Any]:
    """End the run with its cause."""
    _keep_log_tidy()
    state: State[Any] = Failed(message=plain(message or "A stage failed. Its log says why."))
    if (context := FlowRunContext.get()) and context.flow_run:
        show_cause(cast(SyncPrefectClient, context.client), context.flow_run, state)
    return state


def show_cause(api: SyncPrefectClient, run: FlowRun, failed: State[Any]) -> None:
    """Put a failure's cause first in the run's log, and its beginning in the run's name.

    A run's page opens on the oldest entries, and keeps the state's message on another tab.
    A page that is already open may show the new name without reading the log again.
    """
    entry = LogCreate(
        name="lmkiln",
        level=logging.ERROR,
        message=f"{failed.message}\n(Failed at {failed.timestamp:%Y-%m-%d %H:%M:%S %Z}.)",
        # A retry's cause goes above the last one.
        timestamp=cast(
            DateTime, (run.created or failed.timestamp) - timedelta(milliseconds=run.run_count)
        ),
        flow_run_id=run.id,
    )
    cause = textwrap.shorten(printable(failed.message or ""), NAME_LENGTH, placeholder=" ...")
    with tolerating("the cause of the failure"):
        api.create_logs([entry])
        api.update_flow_run(run.id, name=f"{FAILED_NAME.sub('', run.name)} failed: {cause}")


def _keep_log_tidy() -> None:
    for logger in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(logger).addFilter(_tidy)


def _tidy(record: logging.LogRecord) -> bool:
    """Make a log line plain text. Drop the traceback that the engine makes of a `Failed` state."""
    record.msg = plain(str(record.msg))
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun))


def _outputs(experiment: Experiment) -> set[Path]:
    """Return the outputs that this run has put in place. Others may be left from an earlier one."""
    return {Path(out) for stage in experiment.wanted for out in experiment.graph[stage].outs}


def _keep(root: Path, name: str, outputs: list[Path]) -> list[Path]:
    """Copy outputs to where the next run will not replace them."""
    folder = paths.home(root) / paths.KEPT / name
    for output in outputs:
        with replacing(folder / output.name) as new:
            if (root / output).is_dir():
                shutil.copytree(root / output, new, copy_function=_link)
            else:
                _link(root / output, new)
    return [folder / output.name for output in outputs]


def _link(source: str | Path, target: str | Path) -> None:
    """Share a file's bytes where the disk can. No output is ever written in place."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _name(context: FlowRunContext) -> str:
    return context.flow_run.name if context.flow_run else ""


def _rename(context: FlowRunContext, name: str) -> None:
    if (run := context.flow_run) and run.name != name:
        run.name = name
        with tolerating("the run's name"):
            cast(SyncPrefectClient, context.client).update_flow_run(run.id, name=name)
