"""The workspace for runs with overrides. It leaves the user's params.yaml and artifacts/ alone,
and shares their DVC cache, remote, downloads and checkpoints."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.errors import LmkilnError
from lmkiln.pipeline import dvc, paths, results
from lmkiln.pipeline.editing import change_params
from lmkiln.pipeline.params import KEYS, unknown_key
from lmkiln.pipeline.params_file import preset_values
from lmkiln.pipeline.runner import LOCAL_STAGES
from lmkiln.pipeline.template import template_folder

COPIED = (paths.PARAMS, paths.GRAPH, Path(".dvcignore"))


def prepare_scratch(root: Path, preset: str | None, overrides: Mapping[str, Any]) -> Path:
    for key in overrides.keys() - KEYS.keys():
        raise LmkilnError(unknown_key(key))
    scratch = root / paths.SCRATCH
    (scratch / ".dvc").mkdir(parents=True, exist_ok=True)
    for name in COPIED:
        if (root / name).exists():
            shutil.copyfile(root / name, scratch / name)
    _link_the_rest(root, scratch)
    _share_dvc(root, scratch)
    for stage, entry in results.read_lock(root).items():  # what plain DVC has made there
        if stage not in LOCAL_STAGES and not results.results_of(
            root, stage, results.entry_key(entry)
        ):
            results.record(root, stage, entry)
    change_params(
        scratch, overrides, preset_values(preset, root, template_folder()) if preset else {}
    )
    return scratch


def _link_the_rest(root: Path, scratch: Path) -> None:
    """Stages, and whatever else of the user's they may read. Never an output."""
    outputs = {Path(out).parts[0] for stage in dvc.read_graph(root).values() for out in stage.outs}
    own = outputs | {str(name) for name in (*COPIED, paths.LOCK)}
    for entry in scratch.iterdir():
        if entry.is_symlink():
            entry.unlink()
    for entry in root.iterdir():
        link = scratch / entry.name
        if not (entry.name.startswith(".") or entry.name in own or link.exists()):
            link.symlink_to(Path("../..", entry.name))


def _share_dvc(root: Path, scratch: Path) -> None:
    """Through DVC's own reader and writer, which keep relative paths true."""
    from dvc.config import Config

    theirs, ours = (Config(str(folder / ".dvc"), validate=False) for folder in (root, scratch))
    for level in ("repo", "local"):
        with ours.edit(level, validate=False) as config:
            config.clear()
            config.update(theirs.load_one(level))
            config["core"]["no_scm"] = True
            if level == "repo":
                config["cache"].setdefault("dir", str(root / ".dvc/cache"))
