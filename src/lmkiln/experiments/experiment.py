"""An experiment: one run of the stages that lead to a target, and its entry in the journal."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from lmkiln.console import say, showing_on
from lmkiln.experiments import journal
from lmkiln.experiments.scratch import prepare_scratch
from lmkiln.processes import Relay
from lmkiln.recipe.params_file import load_params
from lmkiln.runner.display import STARTED, Display
from lmkiln.runner.executor import Executor
from lmkiln.storage import runs
from lmkiln.workspace import dvc, paths
from lmkiln.workspace.graph import (
    leading_to,
    named_stages,
    read_graph,
    upstream,
)
from lmkiln.workspace.locks import exclusive, machine_turn

# Wanted, though later stages read them.
RESULTS = {paths.MODEL, paths.CHAT, paths.EVAL_METRICS, paths.SAMPLES}


class Experiment:
    """The stages are shown on `display`; or with `relayed`, their lines are passed to `hear`; or
    else they have the terminal. `tick` is called while one runs, and may stop it by raising."""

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
        self.hear: Relay = say
        self.tick: Callable[[], object] = lambda: None
        self.params_text = (root / paths.PARAMS).read_bytes()
        load_params(root)
        self.graph = read_graph(root)
        targets = named_stages(self.graph, target) if target else []
        self.stages = leading_to(self.graph, targets or self.graph)
        read = {earlier for stage in self.stages for earlier in upstream(self.graph, stage)}
        results = {name for name in self.stages if {*map(Path, self.graph[name].outs)} & RESULTS}
        self.wanted = set(targets) or results | set(self.stages) - read  # to have their outputs
        self._executor: Executor | None = None
        self._computed = False

    def advance(self, stage: str) -> bool:
        """Bring one stage up to date.

        Returns whether anything was computed, if output is relayed.
        """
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
            self.hear(line)

    def complete(self, note: str | None) -> str | None:
        for stage in self.stages:
            self.advance(stage)
        return self.finish(note)

    def finish(self, note: str | None) -> str | None:
        """Push and journal the run. Returns its name, if it got as far as a model."""
        with self._shown:
            (executor := self._started()).finish()
        runs.remove_finished(self.root)
        return journal.record(executor.store, self.params_text, self.stages, note)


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
