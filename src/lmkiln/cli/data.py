"""`lmkiln data`."""

import json

from lmkiln.console import say, table
from lmkiln.data.description import describe
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.experiments.experiment import Experiment
from lmkiln.pipeline.setup import ready_workspace
from lmkiln.report.summary import rows_of, title_of, visible
from lmkiln.runner.screens import choose_display
from lmkiln.workspace import paths
from lmkiln.workspace.graph import maker_of, read_graph
from lmkiln.workspace.locks import exclusive


def data() -> None:
    """Prepare the data as far as its shards, and describe it."""
    root, sources = ready_workspace(), None
    graph, display = read_graph(root), choose_display(root)
    with exclusive(root):
        if any(str(paths.DESCRIPTION) in stage.outs for stage in graph.values()):
            Experiment(root, maker_of(graph, paths.DESCRIPTION), display=display).complete(
                note=None
            )
            sources = json.loads((root / paths.DESCRIPTION).read_bytes()).get("sources")
        if sources is None:  # an older recipe or dvc.yaml keeps no description
            experiment = Experiment(root, maker_of(graph, paths.TRAIN_SHARDS), display=display)
            experiment.wanted.update(experiment.stages)
            experiment.complete(note=None)
            tokenizer = load_tokenizer(root / paths.TOKENIZER)
            shards = root / paths.TRAIN_SHARDS, root / paths.VAL_SHARDS
            sources = describe(root / paths.TEXT, root / paths.CLEANING, tokenizer, *shards)
    for name, source in sources.items():
        say(f"\n{title_of(name, source)}")
        samples = [("sample", "|".join(map(visible, tokens))) for tokens in source["samples"]]
        table([(f"  {label}", text) for label, text in (*rows_of(source), *samples)])
