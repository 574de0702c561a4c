"""`lmkiln data`: the data as the model will see it, as a whole or at one step."""

import json
import textwrap
from contextlib import chdir
from pathlib import Path

from lmkiln.console import plural, printable, say, table
from lmkiln.errors import LmkilnError
from lmkiln.experiments.experiment import Experiment
from lmkiln.recipe.recipe import Recipe
from lmkiln.report.summary import rows_of, title_of, visible
from lmkiln.runner.display import choose_display
from lmkiln.runner.workspaces import ready_workspace
from lmkiln.workspace import paths
from lmkiln.workspace.graph import maker_of, read_graph
from lmkiln.workspace.locks import exclusive, running_stages

STEP_INPUTS = (paths.TOKENIZER, paths.TRAIN_SHARDS)


def data(step: int | None) -> None:
    """Prepare the data as far as its shards, and describe it."""
    root = ready_workspace()
    if step is not None and "train" in running_stages(root):  # it has the shards, and the lock
        _show_step(root, step)
        return
    stage, file = maker_of(read_graph(root), paths.DESCRIPTION), root / paths.DESCRIPTION
    with exclusive(root):
        experiment = Experiment(root, stage, display=choose_display(root))
        if step is not None:  # the shards may be only in shared storage
            experiment.wanted.update(maker_of(experiment.graph, x) for x in STEP_INPUTS)
        experiment.complete(note=None)
        if step is not None:
            _show_step(root, step)
            return
        if "sources" not in json.loads(file.read_bytes()):  # as an upgrade may leave it
            experiment.rerun(stage)
    for name, source in json.loads(file.read_bytes())["sources"].items():
        say(f"\n{title_of(name, source)}")
        samples = [("sample", "|".join(map(visible, tokens))) for tokens in source["samples"]]
        table([(f"  {label}", text) for label, text in (*rows_of(source), *samples)])


def _show_step(root: Path, step: int) -> None:
    """Show a step's text. The recipe that was last written says which that is."""
    from lmkiln.data.shards.format import stored_lengths
    from lmkiln.data.shards.steps import passages_of
    from lmkiln.data.tokenizer.tokenizers import load_tokenizer
    from lmkiln.pipeline.train import Settings
    from lmkiln.training.epochs import data_order

    with chdir(root):
        recipe = Recipe("train").read(Settings)
    if not recipe.train.tokens:
        raise LmkilnError("train.tokens is 0, so the run has no steps on text.")
    shards, context = root / paths.TRAIN_SHARDS, recipe.model.context
    settings = recipe.train.fitted(stored_lengths(shards), context)
    if not 1 <= step <= settings.steps:
        raise LmkilnError(f"--step is {step}, and the run's steps are 1 to {settings.steps:,}.")
    tokenizer = load_tokenizer(root / paths.TOKENIZER)
    order = data_order(shards, tokenizer.hash, settings, context, recipe.weights)
    say(f"\nStep {step:,} of {settings.steps:,} has {plural(order.sequences, 'sequence')}.")
    for x in passages_of(order, step - 1, tokenizer):
        source = f", source {x.source}" * bool(x.source)
        within = f', from token {x.offset:,}. It begins "{visible(x.opening)}"' * bool(x.offset)
        say(f"\nSequence {x.row + 1}{source}, document {x.document:,}{within}")
        say(textwrap.indent(printable(x.text), "    "))
