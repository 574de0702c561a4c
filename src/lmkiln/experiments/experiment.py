"""An experiment: one run of the stages that lead to a target, and its entry in the journal.

A run with overrides works in a scratch copy of the workspace. That leaves params.yaml and
artifacts/ alone, and shares the DVC cache, the remote, the downloads and the checkpoints.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from lmkiln.console import say, showing_on
from lmkiln.experiments import journal
from lmkiln.files import write_text
from lmkiln.processes import Relay
from lmkiln.recipe.params_file import load_params
from lmkiln.runner.display import STARTED, Display
from lmkiln.runner.editing import apply_overrides
from lmkiln.runner.executor import Executor
from lmkiln.storage import results, runs
from lmkiln.workspace import dvc, lockfile, paths
from lmkiln.workspace.dvc_internals import share_config
from lmkiln.workspace.graph import (
    Graph,
    leading_to,
    machine_stages,
    named_stages,
    read_graph,
    upstream,
)
from lmkiln.workspace.locks import exclusive, machine_turn

COPIED = (paths.PARAMS, paths.GRAPH, Path(".dvcignore"))
# The outputs that a user wants to have, even if later stages read them.
RESULTS = {paths.MODEL, *paths.TUNED.values(), paths.EVAL_METRICS, paths.SAMPLES}


def prepare_scratch(
    root: Path, preset: str | None, overrides: Mapping[str, Any], params_text: str | None = None
) -> Path:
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
    apply_overrides(scratch, preset, overrides)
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


class Experiment:
    """Stages are shown on `display`, or with `relayed` passed to `on_line`, or else left to print.

    `tick` is called while a stage runs, and may stop it by raising.
    """

    def __init__(
        self,
        root: Path,
        target: str | None,
        *,
        relayed: bool = False,
        may_run: bool = True,
        display: Display | None = None,
    ) -> None:
        self.root, self._relayed, self._may_run, self._display = root, relayed, may_run, display
        self.on_line: Relay = say
        self.tick: Callable[[], object] = lambda: None
        self.params_text = (root / paths.PARAMS).read_bytes()
        params = load_params(root)
        self.graph = read_graph(root)
        targets = named_stages(self.graph, target) if target else []
        self.stages = leading_to(self.graph, targets or self.graph)
        read = {earlier for stage in self.stages for earlier in upstream(self.graph, stage)}
        results = {name for name in self.stages if {*map(Path, self.graph[name].outs)} & RESULTS}
        self.wanted = set(targets) or results | set(self.stages) - read  # to have their outputs
        if params.has_adapters or params.keeps_init:  # then a model refers to those before it
            models = {paths.BASE, paths.MODEL, *paths.TUNED.values()}
            makers = {x for x in self.stages if {*map(Path, self.graph[x].outs)} & models}
            self.wanted |= makers.intersection(leading_to(self.graph, self.wanted & makers))
        self._executor: Executor | None = None
        self._computed = False

    def advance(self, stage: str) -> bool:
        """Bring one stage up to date. With `relayed`, returns whether anything was computed."""
        self._computed = False
        with self._shown:
            self._started().advance(stage, wanted=stage in self.wanted)
        return self._computed

    def rerun(self, stage: str) -> None:
        with self._shown:
            self._started().rerun(stage)

    def _started(self) -> Executor:
        if self._executor is None:  # making it runs the recipe stage
            self._executor = Executor(
                self.root,
                may_run=self._may_run,
                relay=self._relay if self._relayed else None,
                display=self._display,
                tick=lambda: self.tick(),
                graph=self.graph,
            )
        return self._executor

    @property
    def _shown(self) -> AbstractContextManager[None]:
        return showing_on(self._display) if self._display else nullcontext()

    def _relay(self, line: str) -> None:
        self._computed |= line.startswith(STARTED)
        if line:
            self.on_line(line)

    def complete(self, note: str | None) -> str | None:
        for stage in self.stages:
            self.advance(stage)
        return self.finish(note)

    def finish(self, note: str | None) -> str | None:
        """Push and journal the run. Returns its name, if it got as far as a model."""
        with self._shown:
            (executor := self._started()).finish()
        runs.remove_finished(self.root)
        return journal.record(executor.link.store, self.params_text, self.stages, note)


@contextmanager
def workspace_for(
    root: Path,
    preset: str | None,
    overrides: Mapping[str, Any],
    *,
    computes: bool = True,
    params_text: str | None = None,
) -> Iterator[Path]:
    """Wait for this machine, then yield the workspace, or with any changes its scratch copy.

    The changes are made to `params_text`, if that is given, in place of params.yaml.
    """
    with ExitStack() as held:
        if computes:
            held.enter_context(machine_turn())
        dvc.allow_missing_git(root)
        changed = bool(preset or overrides)
        held.enter_context(exclusive(root / paths.SCRATCH if changed else root, wait=True))
        yield prepare_scratch(root, preset, overrides, params_text) if changed else root
