"""From a finished run to the recipe that takes it further."""

import json
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from lmkiln.console import count, say, warn
from lmkiln.data.shards.format import stored_lengths
from lmkiln.errors import LmkilnError
from lmkiln.experiments.experiment import Experiment, workspace_for
from lmkiln.experiments.records import Run
from lmkiln.recipe.params import Params
from lmkiln.recipe.params_file import MACHINE_SECTIONS, load_params, set_params
from lmkiln.runner.display import choose_display
from lmkiln.runner.executor import Executor
from lmkiln.training.config import LENGTH_KEYS, EarlierRun
from lmkiln.training.results import OPTIMIZER_FILE
from lmkiln.workspace import lockfile, paths
from lmkiln.workspace.graph import maker_of


def extend_run(root: Path, run: Run, tokens: int, note: str | None, *, verbose: bool) -> str | None:
    """Take any run on to `tokens`, in the workspace's scratch copy. Returns the new run's name."""
    machine = load_params(root).model_dump(include=set(MACHINE_SECTIONS))
    with workspace_for(root, None, machine, params_text=run.params_text) as scratch:
        set_params(scratch, extension_values(scratch, tokens, run))
        display = choose_display(scratch, verbose=verbose)
        return Experiment(scratch, None, display=display).complete(note)


def extension_values(root: Path, tokens: int, run: Run | None = None) -> dict[str, Any]:
    """Return the keys of params.yaml that take the present recipe's finished run to `tokens`.

    `run` is the run that this should be, where params.yaml has come from a record.
    """
    params, executor = load_params(root), Executor(root, may_run=bool(run))
    if params.keeps_init:
        raise LmkilnError("train.tokens is 0, so there is no run to extend. Raise it, and run.")
    known = []
    with nullcontext() if run else suppress(LmkilnError):  # the data has no result either
        known = [lockfile.hashes(x, "outs") for x in executor.known_results(executor.training)]
    if run and not any(outs.items() <= run.outputs.items() for outs in known):
        raise LmkilnError(
            f"{run.name} was made from other data or code than this workspace has now, so it "
            "cannot be extended. Bring those back; or get its model with `lmkiln runs --get`, and "
            "name that in model.init."
        )
    if not known:
        raise LmkilnError("params.yaml has no finished run to extend. `lmkiln run` makes one.")
    executor.may_run = True  # data that is lost can be prepared again
    for stage in (maker_of(executor.graph, paths.TRAIN_SHARDS), executor.training):
        executor.advance(stage, wanted=True)

    settings = params.train.resolved(params.model)
    lengths = stored_lengths(root / paths.TRAIN_SHARDS)
    done = settings.fitted(lengths, params.model.context)
    metrics = json.loads((root / paths.TRAIN_METRICS).read_bytes())
    if metrics.get("kept_step", done.steps) < done.steps:
        raise LmkilnError(
            "The run was at its best before its end, so it cannot go on from there. Its verdict: "
            + metrics["verdict"]
        )
    if tokens < done.tokens + done.batch_tokens:
        raise LmkilnError(
            f"The run has had {done.tokens:,} tokens. TOKENS is the new total, and should be at "
            f"least a step more: for instance {count(2 * done.tokens)}."
        )
    earlier = settings.model_dump(include=LENGTH_KEYS) | _optimizer_state(params, root)
    values: dict[str, Any] = {"train.tokens": tokens, "train.epochs": "none"}
    if not params.data.mix and lengths[""] == params.data.tokens and tokens > lengths[""]:
        shards = lockfile.output_hashes(lockfile.read_lock(root))[str(paths.TRAIN_SHARDS)]
        earlier |= {"data_tokens": lengths[""], "shards": shards}
        values["data.tokens"] = lengths[""] = max(lengths[""], tokens + 1)
        say(f"data.tokens becomes {count(tokens)}, so that there is unseen text to go on with.")
    if tokens > (held := sum(lengths.values())):
        warn(f"The data has {count(held)} tokens, so the run will pass over some of them again.")
    lineage = [*params.train.lineage, EarlierRun(**earlier)]
    longer = {"tokens": tokens, "epochs": "none", "lineage": lineage}
    settings.model_copy(update=longer).fitted(lengths, params.model.context)  # or raises
    return values | {"train.lineage": [x.model_dump(exclude_defaults=True) for x in lineage]}


def _optimizer_state(params: Params, root: Path) -> dict[str, Any]:
    if (root / paths.MODEL / OPTIMIZER_FILE).exists():
        return {}
    why = "The run was stored without its optimizer's state, by an earlier lmkiln or by choice"
    if params.model.lora_rank:
        raise LmkilnError(
            f"{why}, and its adapters are merged. Copy {paths.MODEL}, and name that in model.init."
        )
    say(f"{why}. It goes on from its weights, with a new optimizer.")
    return {"optimizer_state": "reset"}
