"""`lmkiln.Workspace`."""

import json
from collections.abc import Mapping
from contextlib import nullcontext
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

from lmkiln.distributed.nodes import nodes_from_environment
from lmkiln.errors import LmkilnError
from lmkiln.evaluation.config import JUDGED
from lmkiln.experiments import journal
from lmkiln.experiments.conclusion import compare_runs
from lmkiln.experiments.experiment import Experiment
from lmkiln.experiments.records import Run
from lmkiln.processes import setting_variable
from lmkiln.recipe import sized
from lmkiln.recipe.params_file import dotted, parse_assignments
from lmkiln.runner.display import choose_display
from lmkiln.runner.editing import change_params
from lmkiln.runner.other_nodes import assist
from lmkiln.runner.workspaces import create_workspace, find_workspace, ready_workspace
from lmkiln.storage.runs import ADOPT_VARIABLE
from lmkiln.training.verdict import stage_verdicts
from lmkiln.workspace import paths
from lmkiln.workspace.dvc import has_remote
from lmkiln.workspace.locks import exclusive


class Workspace:
    """A folder with a recipe, in params.yaml, and what has been made from it.

    Bad input raises `lmkiln.errors.LmkilnError`, and a stage that fails `StageFailed`. The message
    of either names the cause.
    """

    def __init__(self, path: str | PathLike[str] = ".") -> None:
        self.path = Path(path).expanduser().resolve()

    def __repr__(self) -> str:
        return f"Workspace({str(self.path)!r})"

    def init(
        self,
        preset: str = "demo",
        data: str | PathLike[str] | None = None,
        *,
        exist_ok: bool = False,
    ) -> Self:
        """Make the workspace from a preset, to train on `data` if that is given.

        With `exist_ok`, one that is already there is left as it is.
        """
        if not (exist_ok and paths.is_workspace(self.path)):
            create_workspace(self.path, preset, None if data is None else fspath(data))
        return self

    def set(self, *changes: str | Mapping[str, Any]) -> dict[str, Any]:
        """Change params.yaml, by `"train.lr=0.02"`, `{"train.lr": 0.02}` or nested keys.

        Nothing changes unless all is valid. Returns what was set, with any keys that follow.
        """
        values: dict[str, Any] = {}
        for change in changes:
            if isinstance(change, str):
                values |= parse_assignments([change])
            else:
                values |= dotted(json.loads(json.dumps(dict(change), default=_plain)))
        changed = change_params(root := find_workspace(self._root), values)
        sized.remember(root, dict.fromkeys(values))
        return changed

    def run(
        self,
        stage: str | None = None,
        *,
        note: str | None = None,
        adopt: bool = False,
        verbose: bool = False,
    ) -> str | None:
        """Run what is stale, as far as `stage`. Returns the run's name, if it has a model.

        An interrupt saves a checkpoint, from which the next call goes on. `note` is shown in
        `runs`, and `adopt` resumes a run that other code began.
        """
        root = ready_workspace(stage, self._root)
        with exclusive(root), setting_variable(ADOPT_VARIABLE, "1") if adopt else nullcontext():
            if nodes_from_environment().index:
                assist(root, stage)
                return None
            experiment = Experiment(root, stage, display=choose_display(root, verbose=verbose))
            if not has_remote(root):  # then no download is saved by leaving an output out
                experiment.wanted.update(experiment.stages)
            return experiment.complete(note)

    def metrics(self) -> dict[str, Any]:
        """Return the last run's figures: those of training, and the scores of evaluation."""
        files = (self._root / path for path in (paths.TRAIN_METRICS, paths.EVAL_METRICS))
        if not (found := [json.loads(path.read_bytes()) for path in files if path.exists()]):
            raise LmkilnError(f"{self.path} has no finished model. Run it first.")
        merged = {key: value for own in found for key, value in own.items() if key != "version"}
        if judged := merged.get(JUDGED, {}).get("train"):
            merged["verdict"] = stage_verdicts({"train": merged}, {"train": judged}, None)["train"]
        return merged

    def runs(self) -> list[Run]:
        """List every finished run, the oldest first, with its `name`, `params` and `metrics`."""
        return journal.list_runs(find_workspace(self._root))

    def compare(self, *names: str) -> dict[str, Any]:
        """Compare the named runs, or all, over their seeds, as `lmkiln compare --json` does."""
        return compare_runs(find_workspace(self._root), self.runs(), names).as_json()

    @property
    def _root(self) -> Path:
        if not paths.is_workspace(self.path):
            raise LmkilnError(f"{self.path} is not a workspace. `init` makes one.")
        return self.path


def _plain(value: Any) -> Any:
    """Turn a path into text, and one of numpy's numbers or arrays into Python's."""
    if isinstance(value, PathLike):
        return fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise LmkilnError(f"{value!r} cannot be a value in params.yaml.")
