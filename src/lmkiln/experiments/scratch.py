"""The workspace for runs with overrides. It leaves the user's params.yaml and artifacts/ alone,
and shares their DVC cache, remote, downloads and checkpoints."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.errors import LmkilnError
from lmkiln.files import write_text
from lmkiln.recipe.params_file import dotted, load_params, preset_values
from lmkiln.runner.editing import change_params
from lmkiln.storage import results
from lmkiln.workspace import lockfile, paths
from lmkiln.workspace.dvc_internals import share_config
from lmkiln.workspace.graph import (
    Graph,
    machine_stages,
    read_graph,
)
from lmkiln.workspace.template import template_folder

COPIED = (paths.PARAMS, paths.GRAPH, Path(".dvcignore"))


def prepare_scratch(
    root: Path, preset: str | None, overrides: Mapping[str, Any], params_text: str | None = None
) -> Path:
    overrides = dotted(overrides)
    scratch = root / paths.SCRATCH
    (scratch / ".dvc").mkdir(parents=True, exist_ok=True)
    for name in COPIED:
        if (root / name).exists():
            shutil.copyfile(root / name, scratch / name)
    if params_text is not None:
        write_text(scratch / paths.PARAMS, params_text)
    lockfile.remove_if_empty(scratch)
    graph = read_graph(root)
    _link_the_rest(root, scratch, graph)
    share_config(root, scratch)
    for stage, entry in lockfile.read_lock(root).items():  # what plain DVC has made there
        known = results.results_of(root, stage, results.entry_key(entry))
        if not known and stage not in machine_stages(graph):
            results.record(root, stage, entry)
    recipe = preset_values(preset, root, template_folder()) if preset else {}
    try:
        change_params(scratch, overrides, recipe, origin="overrides")
    except LmkilnError:
        load_params(root)  # the fault may be that of params.yaml itself
        raise
    return scratch


def _link_the_rest(root: Path, scratch: Path, graph: Graph) -> None:
    """Link the stages and the user's other files into the scratch copy, but no output."""
    outputs = {Path(out).parts[0] for stage in graph.values() for out in stage.outs}
    own = outputs | {str(name) for name in (*COPIED, paths.LOCK)}
    for entry in scratch.iterdir():
        if entry.is_symlink():
            entry.unlink()
    for entry in root.iterdir():
        link = scratch / entry.name
        if not (entry.name.startswith(".") or entry.name in own or link.exists()):
            link.symlink_to(Path("../..", entry.name))
