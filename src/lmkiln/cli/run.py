"""`lmkiln run`, `extend`, `rerun` and `status`."""

import json
import os
import textwrap
from pathlib import Path

from lmkiln.checkpoint.folder import step_of
from lmkiln.config import parse_count
from lmkiln.console import printable, say, table, warn
from lmkiln.distributed.nodes import nodes_from_environment
from lmkiln.errors import LmkilnError
from lmkiln.experiments.experiment import Experiment
from lmkiln.pipeline.executor import Executor
from lmkiln.pipeline.recipe.inputs import absent_sources
from lmkiln.pipeline.recipe.params_file import load_params, set_params
from lmkiln.pipeline.setup import ready_workspace
from lmkiln.pipeline.status import stale_reasons
from lmkiln.pipeline.storage import runs
from lmkiln.pipeline.storage.mirror import stored_checkpoints
from lmkiln.pipeline.storage.remote import Remote, Unreachable
from lmkiln.pipeline.storage.shared_recipes import fetch_recipes
from lmkiln.pipeline.workspace import paths
from lmkiln.pipeline.workspace.dvc import has_remote
from lmkiln.pipeline.workspace.graph import maker_of, named_stages
from lmkiln.pipeline.workspace.locks import exclusive


def run(stage: str | None, adopt: bool, note: str | None) -> None:
    root, nodes = ready_workspace(stage), nodes_from_environment()
    if adopt:
        os.environ[runs.ADOPT_VARIABLE] = "1"
    with exclusive(root):
        if nodes.index:
            Executor(root).assist()
            return
        experiment = Experiment(root, stage)
        if not has_remote(root):  # then no download is saved by leaving an output out
            experiment.wanted.update(experiment.stages)
        experiment.complete(note)
    if stage is None:
        _summarise(root)


def extend(tokens: str, note: str | None) -> None:
    from lmkiln.experiments.extension import extension_values  # imports torch

    root = ready_workspace()
    try:
        total = parse_count(tokens)
    except ValueError as error:
        raise LmkilnError(f"TOKENS is {tokens!r}, and {error}.") from None
    train = load_params(root).train
    if not (train.lineage and train.tokens == total):  # or else this resumes an extension
        with exclusive(root):
            set_params(root, extension_values(root, total))
        say(f"params.yaml now has train.tokens={total}, and the finished run in train.lineage.")
    run(None, adopt=False, note=note)


def rerun(stage: str) -> None:
    root = ready_workspace(stage)
    with exclusive(root):
        experiment = Experiment(root, stage)
        if stage == maker_of(experiment.graph, paths.PROBE):  # or else it keeps its measurements
            from lmkiln.hardware.discovery import discover
            from lmkiln.hardware.probe import cache_path

            cache_path(discover()).unlink(missing_ok=True)
        if nodes_from_environment().index:
            Executor(root).assist(again=True)
        else:
            executor = Executor(root)
            for name in named_stages(experiment.graph, stage):
                executor.rerun(name)
            experiment.finish(note=None)


def _summarise(root: Path) -> None:
    scores = json.loads((root / paths.EVAL_METRICS).read_bytes())
    training = json.loads((root / paths.TRAIN / "metrics.json").read_bytes())
    say(
        f"\nValidation loss {scores['val_loss']:.4f}, {scores['val_bpb']:.4f} bits per byte."
        + f" Trained at {training['tokens_per_second']:,} tokens/s."
        * bool(training["tokens_per_second"])
    )
    say(f"Verdict: {training['verdict']}\n" if "verdict" in training else "")
    samples = json.loads((root / paths.SAMPLES).read_bytes())
    for sample in [x for x in samples if "model" not in x][:1]:
        _quote(sample["prompt"] + sample["text"])
    if chats := (root / paths.CHAT_MODEL).exists():
        say(f"Chat: {json.loads((root / paths.CHAT / 'metrics.json').read_bytes())['verdict']}\n")
    for sample in [x for x in samples if "model" in x][:1]:
        _quote(f"> {sample['prompt']}", sample["text"])
    files = {
        "model": paths.MODEL,
        **({"chat model": paths.CHAT_MODEL} if chats else {}),
        "report": paths.REPORT,
        "exports": paths.EXPORT,
        "metrics": paths.EVAL_METRICS,
        "samples": paths.SAMPLES,
        "training log": paths.TRAIN / "log.jsonl",
        "hardware plans": paths.TRAIN / "plans.json",
    }
    table([(name, os.path.relpath(root / path)) for name, path in files.items()])
    if chats:
        say(f"\nTo talk to it: lmkiln chat {os.path.relpath(root / paths.CHAT_MODEL)}")


def _quote(*texts: str) -> None:
    for text in texts:
        say(textwrap.fill(printable(text), 96, initial_indent="    ", subsequent_indent="    "))
    say()


def status() -> None:
    root = ready_workspace()
    from lmkiln.hardware.discovery import discover  # imports torch, so only once params are valid

    if absent_sources(params := load_params(root), root) and has_remote(root):
        try:
            fetch_recipes(params, root, Remote(root))
        except Unreachable as error:
            warn(f"Cannot look for results in shared storage ({error}).")
    reasons = stale_reasons(params, root, discover().fingerprint)
    table(
        [
            (name, f"stale: {'; '.join(why)}" if why else "up to date")
            for name, why in reasons.items()
        ]
    )
    done = runs.finished_runs(root)
    rows = [
        (run.folder.name, f"step {run.step:,}", run.description)
        for run in runs.unfinished_runs(root)
        if run.folder not in done
    ]
    if has_remote(root):
        try:
            for name, stored in stored_checkpoints(Remote(root)).items():
                rows.append((name, f"step {step_of(stored[0]):,}", "in shared storage"))
        except Unreachable as error:
            warn(f"Cannot list the runs in shared storage ({error}).")
    if rows:
        say("\nUnfinished runs. Each resumes with its recipe; `lmkiln clean RUN` removes one.")
        table(sorted(rows))
