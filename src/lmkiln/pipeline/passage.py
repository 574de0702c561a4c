"""One pass through the pipeline, a stage at a time, as flows and sweeps make it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lmkiln.console import say
from lmkiln.pipeline import dvc, journal, paths, runs
from lmkiln.pipeline.locks import exclusive, machine_turn
from lmkiln.pipeline.params_file import load_params
from lmkiln.pipeline.runner import Runner
from lmkiln.pipeline.scratch import prepare_scratch

RESULTS = ("train", "evaluate", "sample")  # wanted here, although later stages read them


class Passage:
    def __init__(
        self, root: Path, target: str | None, *, relayed: bool = False, may_run: bool = True
    ) -> None:
        self.root, self.graph = root, dvc.read_graph(root)
        self._relayed, self._may_run = relayed, may_run
        self.params_text = (root / paths.PARAMS).read_bytes()
        load_params(root)
        if target:
            dvc.require_stage(self.graph, target)
        self.stages = dvc.leading_to(self.graph, [target] if target else self.graph)
        read = {earlier for stage in self.stages for earlier in dvc.upstream(self.graph, stage)}
        self.wanted = {target} if target else {*RESULTS, *set(self.stages) - read}
        self._runner: Runner | None = None
        self._computed = False

    def advance(self, stage: str) -> bool:
        """Returns whether anything was computed. Only a relayed passage can tell."""
        self._computed = False
        if self._runner is None:  # making it runs the recipe stage
            relay = self._relay if self._relayed else None
            self._runner = Runner(self.root, may_run=self._may_run, relay=relay)
        self._runner.advance(stage, wanted=stage in self.wanted)
        return self._computed

    def _relay(self, line: str) -> None:
        self._computed |= line.startswith("Running stage '")
        if line and not line.startswith(dvc.CHATTER):
            say(line)

    def complete(self, note: str | None) -> str | None:
        for stage in self.stages:
            self.advance(stage)
        return self.finish(note)

    def finish(self, note: str | None) -> str | None:
        """Returns the run's name in the journal, if it got as far as a model."""
        if self._runner:
            self._runner.finish()
        runs.remove_finished(self.root)
        return journal.record(self.root, self.params_text, self.stages, note)


@contextmanager
def workspace_for(
    root: Path, preset: str | None, overrides: Mapping[str, Any], *, computes: bool = True
) -> Iterator[Path]:
    """Wait for this machine, then yield the workspace, or with any changes its scratch copy."""
    with ExitStack() as held:
        if computes:
            held.enter_context(machine_turn())
        dvc.allow_missing_git(root)
        changed = bool(preset or overrides)
        held.enter_context(exclusive(root / paths.SCRATCH if changed else root, wait=True))
        yield prepare_scratch(root, preset, overrides) if changed else root
