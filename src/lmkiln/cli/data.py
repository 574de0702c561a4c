"""`lmkiln data`."""

import json

from lmkiln.console import say, table
from lmkiln.experiments.experiment import Experiment
from lmkiln.report.data import rows_of, title_of, visible
from lmkiln.runner.display import choose_display
from lmkiln.runner.workspaces import ready_workspace
from lmkiln.workspace import paths
from lmkiln.workspace.graph import maker_of, read_graph
from lmkiln.workspace.locks import exclusive


def data() -> None:
    """Prepare the data as far as its shards, and describe it."""
    root = ready_workspace()
    stage, file = maker_of(read_graph(root), paths.DESCRIPTION), root / paths.DESCRIPTION
    with exclusive(root):
        experiment = Experiment(root, stage, display=choose_display(root))
        experiment.complete(note=None)
        if "sources" not in json.loads(file.read_bytes()):  # as an upgrade may leave it
            experiment.rerun(stage)
    sources = json.loads(file.read_bytes())["sources"]
    for name, source in sources.items():
        say(f"\n{title_of(name, source)}")
        samples = [("sample", "|".join(map(visible, tokens))) for tokens in source["samples"]]
        table([(f"  {label}", text) for label, text in (*rows_of(source), *samples)])
